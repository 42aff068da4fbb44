// Package ofi adds the back ends that run on libfabric: "gni" for Cray's Aries
// network, and "ofi:PROVIDER" for any other, such as "ofi:cxi" (Slingshot),
// "ofi:efa" or "ofi:tcp;ofi_rxm". A program links it by a blank import,
//
//	import _ "github.com/xfab-io/xfab/fabric/ofi"
//
// and is built with cgo, libfabric's headers and the tag ofi. Without the tag
// the package is empty. The library itself is loaded when the first endpoint
// opens, so the program also runs where there is none.
//
// gni, cxi and efa have not been run on their hardware. docs/backends.md says
// what has been run, and lists the options.
package ofi

// An endpoint is one libfabric RDM endpoint, shared by all its peers. In the
// order in which a connection meets them:
//
//	library.go    loads libfabric
//	profile.go    what each provider needs, and the options; gni.go has gni's cookie
//	provider.go   the calls into libfabric, through shim.c
//	bootstrap.go  exchanges fabric addresses over TCP, and keeps that connection to see the peer die
//	link.go       shares the provider's queue among peers, and retries
//	stream.go     makes an ordered stream of frames out of unordered packets
//	transfer.go   reads, writes and atomics that a device serves
//	warm.go       moves the cost of rxm's first send to Open
//	device.go     polls; sleep.go sleeps; slots.go has the memory that the provider works in
//
// Package rdma makes a back end of that.
