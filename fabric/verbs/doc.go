// Package verbs adds the "verbs" back end, which runs package fabric on
// InfiniBand and RoCE devices through libibverbs and librdmacm. Import it for
// that effect, and build on Linux with cgo and the tag "verbs":
//
//	import _ "github.com/xfab-io/xfab/fabric/verbs"
//
// Without the tag the package is empty. The build needs the libraries' headers.
// The libraries themselves are loaded when such an endpoint is first opened, so
// the program also starts on a host that lacks them.
//
// # Behaviour and limits
//
// Each peer is one reliable connection, made by the RDMA connection manager. host is the IP
// address of the RDMA device's interface (IPoIB on InfiniBand), and the port is the connection
// manager's own, apart from TCP's and UDP's. A listener takes that number in both its reliable
// and its datagram service. RoCE needs UDP port 4791 open, and the same MTU at both ends. A host
// needs librdmacm1, its device's driver (ibverbs-providers) and access to /dev/infiniband.
//
//	subject                  behaviour
//	Config.Device            an RDMA device, such as mlx5_0, or its interface. By default the route to
//	                         each peer decides, so one endpoint may use several.
//	loopback                 An endpoint cannot listen there. Dialling it reaches this host's RDMA
//	                         address.
//	options                  auth-only, and tos: the IP type of service, from 0 to 255. On RoCE the
//	                         dialer's holds in both directions. By default the host's setting does.
//	messages                 Those posted together share one send, of up to 16.25 KiB. A send of up to
//	                         256 bytes goes inline, if the device allows.
//	RMA of up to 16.25 KiB   is copied through a registered buffer at the initiator
//	longer RMA and messages  move in place. An RMA buffer inside a region uses its registration; one
//	                         that is read into needs a region with Write or Atomic. Other memory is
//	                         registered for the operation, by another goroutine, and never cached,
//	                         because Go may hand its pages back to the kernel.
//	receive buffers          up to 256 for each device, about 4 MiB, shared by all peers. A peer adds
//	                         only a send queue of 128 entries.
//	in flight to one peer    96 transfers and 8 MiB; 512 KiB on Soft-RoCE
//	locked memory            Regions, long messages in flight and the buffers count against "ulimit -l".
//	                         The buffers shrink to fit, so Debian's 8 MiB works for small transfers;
//	                         raise it for real use. Passing it fails a registration or an RMA with
//	                         ErrLimit.
//	loss                     Both devices repeat a packet after a seventh to two sevenths of the shorter
//	                         PeerTimeout, so that their seven retries outlast it. RoCE wants a network
//	                         that seldom drops.
//	access                   A connection serves no RMA until its peer has been admitted and has shown a
//	                         valid key. A region has one device key for all peers, and such keys can be
//	                         guessed, so admit only peers that you trust with every region.
//	atomics                  Limits.CoherentAtomics is true only where the device reports
//	                         IBV_ATOMIC_GLOB. If either device has none, they fail with ErrUnsupported.
//	devices                  One without a shared receive queue is refused. iWARP has not been tried.
package verbs

// The files, in the order of use:
//
//	open.go     finds the devices and binds the port
//	device.go   polls and sleeps
//	connect.go  makes links through the RDMA connection manager
//	probe.go    asks after a silent peer
//	adapter.go  what the links of one RDMA device share
//	send.go     a link's send queue, and the frames in it
//	transfer.go writes, reads and atomics
//	receive.go  the shared receive queue
//	memory.go   registration; pool.go has the bounce buffers
//	errors.go   the device's codes in words
