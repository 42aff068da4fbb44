//go:build provider

// Libxfab-fi is the libfabric provider "xfab". "make provider" builds it as a
// shared library; docs/libfabric.md is its manual.
//
// A call passes through these files in this order:
//
//	transfer.c, objects.c   libfabric's operation tables
//	exports.go              C's types become Go's
//	post.go                 a request becomes a fabric.Op
//	route.go, keys.go       it may wait for a connection or a key
//	channel.go              it is posted to a fabric.Queue, and ends
//	cq.go                   the program reads its completion
//
// One mutex in each domain guards everything opened on that domain. It is never
// held across a call that waits for the network.
package main

import "runtime"

func init() {
	// Launchers pin a rank to one core. With a single P, a program that spins on
	// fi_cq_read would keep handshakes and timers waiting 10 ms at a time.
	if runtime.GOMAXPROCS(0) < 2 {
		runtime.GOMAXPROCS(2)
	}
}

func main() {}
