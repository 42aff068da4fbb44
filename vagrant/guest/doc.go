// Package guest holds the tests that need a real driver or an RDMA device. They
// run in the first of the two QEMU guests that the script "run" boots, and drive
// the command as a user would. See docs/vms.md.
//
// A skipped test fails the run. Each transfer below is checked byte for byte.
//
//	case                                       what must hold                                6.1  6.12
//
//	virtio-net                                 native mode carries every operation, also to  ✓    ✓
//	                                           a peer on kernel UDP
//
//	several queues                             flows that arrive on different queues all     ✓    ✓
//	                                           reach AF_XDP
//
//	a VLAN above a native program              kernel UDP carries it, and the path says           ✓
//	                                           why; after "xfab up" on the VLAN, a ring
//	                                           does
//
//	a bond                                     "xfab up" picks tc, and users without         ✓
//	                                           privileges receive by rings
//
//	an agent in tc mode is killed              no filter or qdisc stays                      ✓
//
//	a tc filter is added beside the agent's    it sees every packet, and the ring goes on    ✓
//
//	netem on a router: 5 to 15 ms each way,    AF_XDP carries every operation                     ✓
//	reordered
//
//	e1000, which has no native XDP             "--mode native" fails with the remedy; auto   ✓
//	                                           takes generic mode and says why
//
//	a hypervisor that refuses the attach       likewise, in the driver's own words           ✓
//
//	MTU 9000                                   a ring carries it on 6.1, whose driver        ✓    ✓
//	                                           refuses XDP there, and native AF_XDP on 6.12
//
//	no privileges                              a member of --xdp-group gets AF_XDP; an       ✓    ✓
//	                                           outsider gets kernel UDP and the reason
//
//	an IPsec policy with ESP, added under      nothing is sent or accepted in clear, and     ✓
//	traffic                                    the path says why
//
//	the tests of bpf                           the verifier accepts the program, and it      ✓
//	                                           steers as it should
//
//	the tests of                               the program answers reads and atomics as the  ✓
//	fabric/internal/transport/udp/xdprma       Go responder does
//
//	the tests of fabric/verbs                  queues, buffers and registrations             ✓
//
//	an address on a VLAN, bond, bridge or      auto takes a ring, xdp refuses, and both say       ✓
//	macvlan, from fabric/test/networks         why
//
//	examples/pingpong                          one binary runs on xdp, udp and verbs              ✓
//
//	verbs without privileges, library, device  it works, or says in one line what to do           ✓
//	file or lockable memory
//
//	part of the conformance suite on verbs     stale keys, a killed peer, a short buffer,         ✓
//	                                           atomics
//
// CI runs the sets 6.1 and roce, which are the column for 6.1 and the last three rows. The set
// zerocopy takes the newest kernel of trixie-backports, and shows on virtio-net that root gets
// zero-copy, that members, generic mode and jumbo frames copy, and that a stopped client leaves
// the host its ping and TCP.
//
// # Networks
//
// On each network the interface has the network's name, and the guests' addresses end in 1 and
// 2.
//
//	network                addresses     device
//	control, always there  10.77.0.0/24  virtio-net, for rsh
//	roce                   10.77.1.0/24  virtio-net under rxe0, MTU 4200
//	virtio                 10.77.2.0/24  virtio-net
//	queues                 10.77.3.0/24  virtio-net with four queues
//	refusing               10.77.4.0/24  virtio-net whose offloads cannot be turned off, so it refuses
//	                                     native XDP
//	e1000                  10.77.5.0/24  e1000
//	zerocopy               10.77.6.0/24  virtio-net with the DMA interface that zero-copy needs
//
// # Verbs beside perftest
//
// "make vm-perftest" alternates the programs in the same two guests: 100 operations of 64 bytes
// for latency, and 24 writes of 1 MiB, 8 in flight, for bandwidth. It gives the median of three
// rounds, and says nothing about RDMA hardware.
//
// ib_write_lat and xfab's send are half a round trip; xfab's write is the whole time to
// completion. Soft-RoCE needs a processor, and perftest polls without pause while xfab sleeps.
// With one processor that favours xfab's bandwidth, so XFAB_VM_CPUS=2 is fairer. The latencies
// mostly show how the host schedules the emulator.
package guest
