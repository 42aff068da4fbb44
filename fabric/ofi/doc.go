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
//
// # Who serves RMA
//
// A provider in software checks a key only as an access begins, and finishes the access even if
// the region has been closed meanwhile. It also copies in C, where a memory fault ends the
// process. So xfab gives regions only to devices. Over any other provider an access travels in
// frames of up to 16 KiB, and the owner's process serves it, as it does over UDP.
//
//	provider                          reads and writes  atomics
//	gni, cxi                          the device        the device
//	verbs;ofi_rxm                     the device        the process
//	tcp, sockets, efa and all others  the process       the process
//
// A cached registration can outlive its region or its pages. On cxi and verbs;ofi_rxm the
// process therefore serves everything if FI_MR_CACHE_MAX_COUNT is set to other than 0, or is
// unset and something else has loaded libfabric first. Path.Why says so.
//
// # Connecting
//
// host:port is a TCP port. Over that connection the two sides exchange fabric addresses, and the
// dialer then probes the fabric until it gets an answer. If none comes, Connect fails with
// ErrUnreachable and says that TCP worked. The connection stays open, one descriptor for each
// peer, so that the death of a process is noticed at once. tcp and sockets also listen on a port
// of the kernel's choice, which a firewall must let through.
//
// # Costs and limits
//
//	subject                behaviour
//	copying                RMA that a device serves is copied once at the initiator, through registered
//	                       buffers of at most 256 KiB, and not at the target. libfabric cannot take an
//	                       operation back from a shared endpoint, and this lets one to a lost peer end
//	                       in time.
//	registrations          A region that a device serves takes one for each peer that uses it, so that
//	                       one peer can be shut out. If the device has no more, or cannot pin the
//	                       memory, that peer's operation fails with ErrLimit.
//	in flight to one peer  2 MiB of RMA, 32 packets of messages, and 96 of the provider's operations in
//	                       all
//	in flight to all       Half the provider's queue and half of Budget. Beyond that each peer still
//	                       gets one packet and one transfer. The provider's own memory, about 40 MB for
//	                       tcp;ofi_rxm, is outside Budget.
//	sleeping               Only tcp has a wait descriptor that xfab trusts. Elsewhere an idle endpoint
//	                       polls at least every millisecond for 20 ms, then every 100 ms, and peers wake
//	                       it by a byte over the TCP connection.
//	closing                gni cannot cancel what is on the wire. If that has not ended in 100 ms,
//	                       Close logs a warning and leaves the endpoint's buffers allocated.
//	atomics                Limits.CoherentAtomics is false where a device serves them: there, do not mix
//	                       peers' atomics with sync/atomic on one word.
//
// # Environment
//
// Before it loads libfabric, xfab sets these in the C environment of the process, unless you
// have. Another user of libfabric in the same process sees them too. If that one starts
// libfabric first, set them yourself.
//
//	variable                                  why
//
//	IPATH_NO_BACKTRACE=1, HFI_NO_BACKTRACE=1  The psm libraries would replace Go's signal
//	                                          handlers. Any that is replaced all the same is
//	                                          put back.
//
//	FI_MR_CACHE_MAX_COUNT=0,                  A registration cache does not see Go return pages
//	FI_MR_CACHE_MONITOR=disabled              to the kernel.
//
//	FI_AV_REMOVE_CLEANUP=1                    A lost peer's connection is closed.
//
//	FI_OFI_RXM_MSG_RX_SIZE=128                It spares each endpoint 55 MB.
//
//	FI_SOCKETS_CONN_TIMEOUT=200,              sockets blocks while it connects.
//	FI_SOCKETS_MAX_CONN_RETRY=1
package ofi

// An endpoint is one libfabric RDM endpoint, shared by all its peers. In the
// order in which a connection meets them:
//
//	library.go    loads libfabric
//	profile.go    what each provider needs, and the options; gni.go and cxi.go have what jobs must share
//	provider.go   the calls into libfabric, through shim.c
//	bootstrap.go  exchanges fabric addresses over TCP, and keeps that connection to see the peer die
//	link.go       shares the provider's queue among peers, and retries
//	stream.go     makes an ordered stream of frames out of unordered packets
//	transfer.go   reads, writes and atomics that a device serves
//	warm.go       moves the cost of rxm's first send to Open
//	device.go     polls; sleep.go sleeps; slots.go has the memory that the provider works in
//	close.go      takes that memory back
//
// Package rdma makes a back end of that.

// # What stands in for the hardware
//
// testdata/strict is a library that tests load in place of libfabric. Its provider gni is the
// real tcp;ofi_rxm under the rules below, which come from prov/gni and fi_gni(7) of libfabric
// 1.20.1. The back end has no test hook, so the code that runs is the code that would run on
// Aries. That shows that xfab keeps these rules, and no more.
//
//	the provider                      xfab                            the stand-in
//
//	fi_shutdown tells no peer         RDM endpoints; the TCP          refuses other endpoints
//	                                  connection and keepalives
//
//	basic registration                asks for it                     offers no other
//
//	caches registrations, and may     turns both off                  refuses to register before that
//	release them lazily
//
//	48-byte addresses, whose cookie   compares cookies over TCP       loses messages and refuses RMA
//	field is zero for an unbound                                      across cookies
//	endpoint
//
//	crashes on a cookie that the      asks GNI_GetPtag first          ends the process
//	node lacks
//
//	does not name a sender that is    puts its own link id in each    names no sender, and refuses
//	not in the address vector         packet                          unknown addresses
//
//	orders only send after send, and  numbers packets, and waits for  shuffles RMA and completions
//	completes in any order            each write's completion
//
//	takes FI_DELIVERY_COMPLETE only   sets it there                   refuses writes otherwise
//	in op_flags
//
//	injects 64 bytes; one iov for     never injects; one iov; counts  refuses more
//	RMA; queues of 500                what it posts
//
//	reads in units of 4 bytes;        widens reads in its own buffer  refuses others
//	atomics on one aligned word
//
//	rejects FI_WAIT_FD                polls, and is woken over TCP    refuses it
//
//	posted operations hold a closed   cancels them, and keeps the     refuses to close or deregister
//	endpoint                          memory of any that it cannot    under them
//
// Its cxi and efa differ as those of libfabric 2.6 do:
//
//	cxi reuses its own keys           chooses random ones             refuses FI_MR_PROV_KEY
//
//	cxi talks within one VNI          compares VNIs over TCP          loses messages across VNIs
//
//	efa aborts on an error of its     binds one, and counts its       fails its first handshake
//	own without an event queue        errors as provider_error
//
//	efa crashes on an atomic to a     gives it no region              refuses one
//	closed key
//
//	efa drops a removed address's     reclaims sends; keeps messages  drops sends; refuses longer
//	operations without a completion   within one packet               messages
//
//	command           runs, as root
//	"make test-ofi"   the back end's own tests, then the suite on tcp;ofi_rxm and sockets with mr=basic,
//	                  and as gni on the stand-in
//	"make test-ofi2"  the suite on both providers of libfabric 2, which micromamba installs from
//	                  conda-forge; or give LIBFABRIC2=PREFIX
//
// The greeting over TCP is laid out in greeting.go, and the packets in stream.go. Each is at
// version 2, and is pinned by a test of golden bytes.
