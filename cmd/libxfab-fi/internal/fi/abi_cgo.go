//go:build provider

// Package fi is libfabric's vocabulary in Go: constants, error numbers and
// structures, and the limits that the provider states.
package fi

/*
#cgo LDFLAGS: -lfabric
#include <sched.h>
#include <stdlib.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>
#include "provider_limits.h"
*/
import "C"

import "unsafe"

const (
	Msg              = C.FI_MSG
	Tagged           = C.FI_TAGGED
	RMA              = C.FI_RMA
	Atomic           = C.FI_ATOMIC
	Send             = C.FI_SEND
	Recv             = C.FI_RECV
	Read             = C.FI_READ
	Write            = C.FI_WRITE
	RemoteRead       = C.FI_REMOTE_READ
	RemoteWrite      = C.FI_REMOTE_WRITE
	DirectedRecv     = C.FI_DIRECTED_RECV
	RemoteCQData     = C.FI_REMOTE_CQ_DATA
	MultiRecv        = C.FI_MULTI_RECV
	More             = C.FI_MORE
	Peek             = C.FI_PEEK
	Claim            = C.FI_CLAIM
	Discard          = C.FI_DISCARD
	Fence            = C.FI_FENCE
	Completion       = C.FI_COMPLETION
	Inject           = C.FI_INJECT
	TransmitComplete = C.FI_TRANSMIT_COMPLETE
	DeliveryComplete = C.FI_DELIVERY_COMPLETE
	MatchComplete    = C.FI_MATCH_COMPLETE
	Selective        = C.FI_SELECTIVE_COMPLETION

	TxFlags = C.XFAB_TX_FLAGS | RemoteCQData | More | Fence
	RxFlags = C.XFAB_RX_FLAGS | More

	ConnReq   = C.FI_CONNREQ
	Connected = C.FI_CONNECTED
	Shutdown  = C.FI_SHUTDOWN

	NoAddress = ^uint64(0) // FI_ADDR_UNSPEC and FI_ADDR_NOTAVAIL

	MaxInject  = C.XFAB_INJECT_SIZE
	MaxSending = C.XFAB_TX_SIZE
	MaxPosted  = C.XFAB_RX_SIZE
	MaxSize    = C.XFAB_MAX_SIZE
	MaxRegions = C.XFAB_MR_COUNT
	MaxCMData  = C.XFAB_CM_DATA_SIZE
	TagBits    = C.XFAB_TAG_BITS
)

// The error numbers.
const (
	ErrAccess       Errno = C.FI_EACCES
	ErrAddrInUse    Errno = C.FI_EADDRINUSE
	ErrAddrNotAvail Errno = C.FI_EADDRNOTAVAIL
	ErrAgain        Errno = C.FI_EAGAIN
	ErrAvail        Errno = C.FI_EAVAIL
	ErrBadFlags     Errno = C.FI_EBADFLAGS
	ErrBadState     Errno = C.FI_EOPBADSTATE
	ErrBusy         Errno = C.FI_EBUSY
	ErrCanceled     Errno = C.FI_ECANCELED
	ErrConnAborted  Errno = C.FI_ECONNABORTED
	ErrConnRefused  Errno = C.FI_ECONNREFUSED
	ErrConnReset    Errno = C.FI_ECONNRESET
	ErrDomain       Errno = C.FI_EDOMAIN
	ErrHostUnreach  Errno = C.FI_EHOSTUNREACH
	ErrInvalid      Errno = C.FI_EINVAL
	ErrIO           Errno = C.FI_EIO
	ErrKeyRejected  Errno = C.FI_EKEYREJECTED
	ErrMsgSize      Errno = C.FI_EMSGSIZE
	ErrNoAV         Errno = C.FI_ENOAV
	ErrNoCQ         Errno = C.FI_ENOCQ
	ErrNoEntry      Errno = C.FI_ENOENT
	ErrNoEQ         Errno = C.FI_ENOEQ
	ErrNoKey        Errno = C.FI_ENOKEY
	ErrNoMemory     Errno = C.FI_ENOMEM
	ErrNoMessage    Errno = C.FI_ENOMSG
	ErrNoSpace      Errno = C.FI_ENOSPC
	ErrNoSys        Errno = C.FI_ENOSYS
	ErrNotConnected Errno = C.FI_ENOTCONN
	ErrNotSupported Errno = C.FI_EOPNOTSUPP
	ErrTimedOut     Errno = C.FI_ETIMEDOUT
	ErrTooManyFiles Errno = C.FI_EMFILE
	ErrTooSmall     Errno = C.FI_ETOOSMALL
	ErrTruncated    Errno = C.FI_ETRUNC
)

func (e Errno) Error() string { return C.GoString(C.fi_strerror(C.int(e))) }

// CQEntry is struct fi_cq_tagged_entry, of which each other format is a prefix.
type CQEntry struct {
	Context   uintptr
	Flags     uint64
	Len, Buf  uintptr
	Data, Tag uint64
}

var _ [C.sizeof_struct_fi_cq_tagged_entry]byte = [unsafe.Sizeof(CQEntry{})]byte{}

// Bytes views the entry as C does.
func (e *CQEntry) Bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(e)), unsafe.Sizeof(*e)) }

// A Pointer points to C's memory.
type Pointer = unsafe.Pointer

// NewConnReq returns the handle of a connection request. It holds nothing: the
// request is looked up by its address, so that a stale one is only an error.
func NewConnReq() Pointer {
	fid := (*C.struct_fid)(C.malloc(C.sizeof_struct_fid))
	*fid = C.struct_fid{fclass: C.FI_CLASS_CONNREQ}
	return Pointer(fid)
}

// FreeConnReq frees such a handle.
func FreeConnReq(handle Pointer) { C.free(handle) }

// AddressOf returns the address of a buffer's first byte.
func AddressOf(buf []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) }

// Yield offers this core to other threads.
func Yield() { C.sched_yield() }
