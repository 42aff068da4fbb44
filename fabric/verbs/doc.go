// Package verbs adds the "verbs" back end, which runs package fabric on
// InfiniBand and RoCE devices through libibverbs and librdmacm. Import it for
// that effect, and build on Linux with cgo and the tag "verbs":
//
//	import _ "github.com/xfab-io/xfab/fabric/verbs"
//
// Without the tag the package is empty. The build needs the libraries' headers.
// The libraries themselves are loaded when such an endpoint is first opened, so
// the program also starts on a host that lacks them.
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
