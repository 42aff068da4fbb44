package sim

// Real engines run the real protocol on a virtual clock. One seed draws the hosts, their work
// and cancels, the network (loss, duplicates, reordering, corruption, delay, a bottleneck) and
// the faults: one-way and full partitions, pauses, restarts, a dead link, a smaller MTU, a new
// NAT port, a lost agent. A model checks every outcome: order, each byte, atomics that count
// once, memory that must not change any more, that nothing fails without cause and nothing
// hangs.
//
// To replay one seed and have its story told:
//
//	go test ./fabric/test/sim -run Stories -v -seed 42
