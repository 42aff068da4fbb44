// Package faults tries the native protocol on real network namespaces, under
// loss, outages, floods and crowds. It exports nothing, and its tests need root.
//
// The tests check what must be exact, and that each fault really happened. What
// depends on speed is in the benchmarks, which "make rates" runs. Limits, closed
// ports and secrets are tested for every back end in package conformance.
//
// The tests need nft, tc and ping, and run on udp, xdp, auto and secret; the three costliest on
// two of these. Faults are made frame by frame in the namespace of the bridge, and a test fails
// if the counters show that its faults did not happen. Loss and its like strike UDP alone, so the
// tests of every byte decline TCP. Package bulk has the faults of TCP.
//
//	fault                                           what must hold
//
//	5% loss                                         every byte of every operation, from 1 byte to 64
//	                                                MiB
//
//	10% loss, 3% duplicates, 5% reordering, 2% bit  every byte; 100,000 fetch-adds with an exact
//	flips                                           count and unique results; one peer for each
//	                                                connect; every Close delivers
//
//	"kill -9", SIGSTOP, a restart or a cut link in  every operation ends within 4/3 of PeerTimeout,
//	mid-transfer                                    and a bystander is served throughout
//
//	a cut or a stop for 55% of PeerTimeout          nothing is lost, repeated or reordered
//
//	a flood of messages that nobody receives        the heap grows by less than the budget, and a
//	                                                bystander is served throughout
//
//	1,000 peers                                     all work, and each takes at most 64 KiB of heap
//	                                                when idle
//
//	peers that close, die or fall silent            heap, goroutines and descriptors return to where
//	                                                they were
//
//	a million messages on xdp                       the kernel's UDP counters stand all but still,
//	                                                and ping and TCP go on working
//
// In "make rates" the bottleneck is a 1 Gbit/s token bucket with a 2 ms queue. Rates count
// payload, so headers keep them below about 95% of the link.
package faults
