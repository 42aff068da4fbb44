//go:build provider

// Package provider implements libfabric's objects on package fabric. It has no C.
//
// A data transfer passes through these files in this order:
//
//	post.go             a Request becomes a fabric.Op
//	route.go, keys.go   it may wait for a connection or a key
//	channel.go          it is posted to a fabric.Queue, and ends
//	cq.go, counter.go   the program reads its completion, or its count
//
// One mutex in each domain guards everything opened on that domain. It is never
// held across a call that waits for the network.
package provider

import "strings"

// These reach libfabric. The library sets them as it loads.
var (
	// Param returns the value of FI_XFAB_<name>.
	Param func(name string) string
	// LogWarning writes to libfabric's log. LogFailure is shown even if that is off.
	LogWarning, LogFailure func(text string)
)

// logWriter passes xfab's log on to libfabric's.
type logWriter struct{}

func (logWriter) Write(line []byte) (int, error) {
	LogWarning(strings.TrimSpace(string(line)))
	return len(line), nil
}
