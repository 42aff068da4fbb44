//go:build provider

package main

// libfabric's constants and the provider's C helpers, for the files without cgo.

/*
#cgo CFLAGS: -Wall
#cgo LDFLAGS: -lfabric
#include <sched.h>
#include "provider.h"
*/
import "C"

import (
	"unsafe"
)

const (
	fiMsg              = C.FI_MSG
	fiTagged           = C.FI_TAGGED
	fiRMA              = C.FI_RMA
	fiAtomic           = C.FI_ATOMIC
	fiSend             = C.FI_SEND
	fiRecv             = C.FI_RECV
	fiRead             = C.FI_READ
	fiWrite            = C.FI_WRITE
	fiRemoteRead       = C.FI_REMOTE_READ
	fiRemoteWrite      = C.FI_REMOTE_WRITE
	fiDirectedRecv     = C.FI_DIRECTED_RECV
	fiRemoteCQData     = C.FI_REMOTE_CQ_DATA
	fiMore             = C.FI_MORE
	fiPeek             = C.FI_PEEK
	fiClaim            = C.FI_CLAIM
	fiDiscard          = C.FI_DISCARD
	fiFence            = C.FI_FENCE
	fiCompletion       = C.FI_COMPLETION
	fiInject           = C.FI_INJECT
	fiTransmitComplete = C.FI_TRANSMIT_COMPLETE
	fiDeliveryComplete = C.FI_DELIVERY_COMPLETE
	fiMatchComplete    = C.FI_MATCH_COMPLETE
	fiSelective        = C.FI_SELECTIVE_COMPLETION

	txFlags = C.XFAB_TX_FLAGS | fiRemoteCQData | fiMore | fiFence
	rxFlags = C.XFAB_RX_FLAGS | fiMore

	fiConnReq   = C.FI_CONNREQ
	fiConnected = C.FI_CONNECTED
	fiShutdown  = C.FI_SHUTDOWN

	noAddress = ^uint64(0) // FI_ADDR_UNSPEC and FI_ADDR_NOTAVAIL

	maxInject  = C.XFAB_INJECT_SIZE
	maxSending = C.XFAB_TX_SIZE
	maxPosted  = C.XFAB_RX_SIZE
	maxSize    = C.XFAB_MAX_SIZE
	maxRegions = C.XFAB_MR_COUNT
	maxCMData  = C.XFAB_CM_DATA_SIZE
	tagBits    = C.XFAB_TAG_BITS
)

//nolint:errname // named after libfabric's
const (
	eAccess       errno = C.FI_EACCES
	eAddrInUse    errno = C.FI_EADDRINUSE
	eAddrNotAvail errno = C.FI_EADDRNOTAVAIL
	eAgain        errno = C.FI_EAGAIN
	eAvail        errno = C.FI_EAVAIL
	eBadFlags     errno = C.FI_EBADFLAGS
	eBadState     errno = C.FI_EOPBADSTATE
	eBusy         errno = C.FI_EBUSY
	eCanceled     errno = C.FI_ECANCELED
	eConnAborted  errno = C.FI_ECONNABORTED
	eConnRefused  errno = C.FI_ECONNREFUSED
	eConnReset    errno = C.FI_ECONNRESET
	eDomain       errno = C.FI_EDOMAIN
	eHostUnreach  errno = C.FI_EHOSTUNREACH
	eInvalid      errno = C.FI_EINVAL
	eIO           errno = C.FI_EIO
	eKeyRejected  errno = C.FI_EKEYREJECTED
	eMsgSize      errno = C.FI_EMSGSIZE
	eNoAV         errno = C.FI_ENOAV
	eNoCQ         errno = C.FI_ENOCQ
	eNoEntry      errno = C.FI_ENOENT
	eNoEQ         errno = C.FI_ENOEQ
	eNoKey        errno = C.FI_ENOKEY
	eNoMemory     errno = C.FI_ENOMEM
	eNoMessage    errno = C.FI_ENOMSG
	eNoSpace      errno = C.FI_ENOSPC
	eNoSys        errno = C.FI_ENOSYS
	eNotConnected errno = C.FI_ENOTCONN
	eNotSupported errno = C.FI_EOPNOTSUPP
	eTooSmall     errno = C.FI_ETOOSMALL
	eTruncated    errno = C.FI_ETRUNC
)

// The severities of logLine.
const (
	note    = C.XFAB_NOTE
	warning = C.XFAB_WARNING
	failure = C.XFAB_FAILURE // shown even if libfabric's log is off
)

func (e errno) Error() string { return C.GoString(C.fi_strerror(C.int(e))) }

func cString(s string) *C.char { return (*C.char)(unsafe.Pointer(&append([]byte(s), 0)[0])) }

func logLine(severity uint32, text string) { C.xfab_log(severity, cString(text)) }

// param returns the value of FI_XFAB_<name>.
func param(name string) string { return C.GoString(C.xfab_param(cString(name))) }

// remember returns the prov_errno under which fi_cq_strerror finds a sentence.
func remember(sentence string) C.int { return C.xfab_remember(cString(sentence)) }

// yield offers this core to other threads.
func yield() { C.sched_yield() }

// cMemory is memory from malloc.
type cMemory = unsafe.Pointer

// A descriptor is the C side of an object.
type descriptor = *C.struct_xfab_object

// newTicket returns the handle of a connection request. It holds nothing: the
// request is looked up by its address, so that a stale one is only an error.
func newTicket() uintptr {
	fid := (*C.struct_fid)(C.malloc(C.sizeof_struct_fid))
	*fid = C.struct_fid{fclass: C.FI_CLASS_CONNREQ}
	return uintptr(unsafe.Pointer(fid))
}

func freeTicket(ticket uintptr) { C.free(cPointer(ticket)) }

// cPointer turns the address of C memory back into a pointer.
func cPointer(address uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&address)) }

// cBytes views C memory.
func cBytes(p unsafe.Pointer, n C.size_t) []byte {
	if p == nil {
		return nil
	}
	return unsafe.Slice((*byte)(p), n)
}

func addressOf(buf []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) }

// object returns the Go side of an object. Every call from C starts here.
func object[T any](handle C.uintptr_t) T {
	reserveStack(handle == 0)
	return handles.get(uintptr(handle)).(T)
}

// reserveStack makes the goroutine's stack long enough for a signal handler. One
// that the program installed without SA_ONSTACK runs on whatever stack it
// interrupts, and would overrun a goroutine's few kilobytes. Only the check on
// entry, which grows the stack to hold the frame, is ever run. The frame is just
// over 128 KiB, so the stack gets 256: enough for a signal in here too. The build
// keeps the collector from shrinking it again; see mk/provider.mk.
//
//go:noinline
func reserveStack(never bool) {
	if never {
		var a, b halfFrame // one variable of this size would go on the heap
		keep(&a, &b)
	}
}

type halfFrame [65 << 10]byte

//go:noinline
func keep(_, _ *halfFrame) {}
