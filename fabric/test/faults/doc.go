// Package faults tries the native protocol on real network namespaces, under
// loss, outages, floods and crowds. It exports nothing, and its tests need root.
//
// The tests check what must be exact, and that each fault really happened. What
// depends on speed is in the benchmarks, which "make rates" runs. Limits, closed
// ports and secrets are tested for every back end in package conformance.
package faults
