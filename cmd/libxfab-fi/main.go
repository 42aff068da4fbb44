//go:build provider

// Libxfab-fi is the libfabric provider "xfab". "make provider" builds it as a
// shared library; docs/libfabric.md is its manual.
//
// A call enters by libfabric's operation tables in transfer.c, queues.c and objects.c.
// exports.go and queues.go turn C's types into Go's, and internal/provider does the work.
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
