package agent

// # Attaching by tc
//
// Other programs are left as they are, and in tc mode they see every packet first. The agent
// moves behind one that comes later. It attaches by a tcx link, which ends with its process.
// Before Linux 6.6, or beside another's filter, it adds a filter of the last priority instead,
// and the qdisc clsact if there is none. That filter does nothing once the agent is gone, and a
// second small process, "xfab sweep", then removes both. If that was killed too, the next "xfab
// up" or "xfab down" removes them.
//
// # Modes
//
// On veth, native mode would turn off the other end's segmentation offload. On Hyper-V
// (hv_netvsc) it would lose the frames that arrive by the virtual function, so it is refused
// there.
//
// # Zero-copy
//
// In zero-copy the device receives all of a queue's traffic, not only xfab's, straight into the
// socket's memory. The agent asks for it only where that can do the host no harm.
//
//	sockets copy                                       because in zero-copy
//
//	for anyone but root with CAP_NET_RAW               the process could read everything that arrives on
//	                                                   its queue
//
//	in generic mode                                    drivers accept the socket and then send nothing
//
//	at an MTU above 3,046                              some drivers drop every frame that spans buffers
//
//	on ENA, unless "--mode native" is given            the driver restarts the whole device as each
//	                                                   socket opens and closes
//
//	if the driver does not tell the size of its ring,  the socket needs spare buffers for that whole
//	or the agent cannot lock enough memory             ring
//
// The spare buffers keep the queue working for the host while the socket's process is stopped.
// Run "xfab down" before raising the MTU under zero-copy sockets: mlx5 refuses the change, and
// other drivers may drop long frames until the process has given up its old sockets.
//
// # Clients
//
// Members cannot read others' traffic:
//
//   - A process proves its port by handing the agent its bound UDP socket, which must be of this
//     network namespace and must not share the port. The agent holds that socket while it
//     steers, and keeps checking it.
//   - A packet goes to a process only if it is for that socket's address and port, and carries
//     the random id of one of that process's sessions. Handshakes always go to the kernel, so a
//     port that is translated to a container stays the container's.
//   - Each queue and each ring has one owner, with memory of its own. A packet that arrives on
//     another's queue goes to its own ring.
//   - The program answers reads and atomics only from memory that the port's owner has shared
//     with it. The agent makes that memory, so it counts in the agent's control group, and
//     against the member's quota for as long as anyone has it mapped.
//   - The agent takes a client's user and groups from the kernel, and a client trusts only an
//     agent of root or of its own user. Where a user namespace hides the agent's user, the agent
//     proves that it has CAP_NET_ADMIN or CAP_NET_RAW over the network namespace. Another user's
//     process that poses as the agent is ignored, and cannot keep the real one from starting.
//
// Before Linux 6.4 a socket must be handed over before it is bound, and its holder could choose
// zero-copy. There, members get AF_XDP only on drivers known to have none, such as veth,
// virtio-net and e1000e. A member that breaks off 32 such handovers, whose sockets stay outside
// its quota, is refused from then on.
//
// A ring needs the fix for CVE-2024-41009: Linux 6.10, or an older kernel whose BTF shows it.
//
// # Limits
//
// An agent steers 256 queues and 4,096 rings, and holds 4,096 session tables and chunks of Alloc
// memory together. It keeps 512 connections for each user, and serves 4 scrapes at once. A
// scrape or "xfab status" reads 256 MiB from one user's processes, which is about 250,000 peers,
// and lists the rest with an error.
//
// With a user namespace, each id that a container can take has a quota of its own, so all users
// together may lock only 16 quotas in rings and shared memory.
