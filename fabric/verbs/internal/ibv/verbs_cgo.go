//go:build verbs && linux && cgo

package ibv

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"runtime"
	"sync"
	"syscall"
	"unsafe"
)

// Load loads the libraries, and must succeed before anything else is called.
// Its error is the dynamic linker's text.
var Load = sync.OnceValue(func() error {
	reason := C.xv_load()
	if reason == nil {
		return nil
	}
	defer C.free(unsafe.Pointer(reason))
	return errors.New(C.GoString(reason))
})

// cause is the error of a call that is known to have failed.
func cause(errno error) error {
	if errno == nil {
		return syscall.EIO
	}
	return errno
}

// check is the error of a call that returns 0, an errno, or -1 with errno set.
func check(result C.int, errno error) error {
	switch {
	case result == 0:
		return nil
	case result > 0:
		return syscall.Errno(result)
	}
	return cause(errno)
}

// Context is an RDMA device. All IDs of the process on one device have the same.
type Context struct{ c *C.struct_ibv_context }

// Name is the device's name, such as "mlx5_0".
func (c Context) Name() string { return C.GoString(&c.c.device.name[0]) }

// Attributes are what a device can do.
type Attributes struct {
	Vendor                   uint32
	MaxSendQueue, MaxCQ      int
	MaxSRQ                   int // 0 if it has no shared receive queues
	MaxServed, MaxInitiated  int // reads and atomics in flight on one queue pair
	Atomics, CoherentAtomics bool
}

// Query returns the device's attributes.
func (c Context) Query() (Attributes, error) {
	var a C.struct_ibv_device_attr
	result, errno := C.xv_ibv_query_device(c.c, &a)
	return Attributes{
		Vendor:       uint32(a.vendor_id),
		MaxSendQueue: int(a.max_qp_wr), MaxCQ: int(a.max_cqe), MaxSRQ: int(a.max_srq_wr),
		MaxServed: int(a.max_qp_rd_atom), MaxInitiated: int(a.max_qp_init_rd_atom),
		Atomics: a.atomic_cap != C.IBV_ATOMIC_NONE, CoherentAtomics: a.atomic_cap == C.IBV_ATOMIC_GLOB,
	}, check(result, errno)
}

// Domain is a protection domain.
type Domain struct {
	pd *C.struct_ibv_pd
	// devices keeps the context open, which librdmacm would close under us
	// once a removed device had no ID left.
	devices **C.struct_ibv_context
}

// NewDomain returns a new protection domain.
func (c Context) NewDomain() (*Domain, error) {
	devices, errno := C.xv_rdma_get_devices(nil)
	if devices == nil {
		return nil, cause(errno)
	}
	pd, errno := C.xv_ibv_alloc_pd(c.c)
	if pd == nil {
		C.xv_rdma_free_devices(devices)
		return nil, cause(errno)
	}
	return &Domain{pd, devices}, nil
}

// Close frees the domain, after everything else of its device.
func (d *Domain) Close() {
	C.xv_ibv_dealloc_pd(d.pd)
	C.xv_rdma_free_devices(d.devices)
}

// Access is what a device may do to registered memory, besides reading it for local requests.
type Access int

// The rights. RemoteWrite and RemoteAtomic need LocalWrite.
const (
	LocalWrite   Access = C.IBV_ACCESS_LOCAL_WRITE
	RemoteWrite  Access = C.IBV_ACCESS_REMOTE_WRITE
	RemoteRead   Access = C.IBV_ACCESS_REMOTE_READ
	RemoteAtomic Access = C.IBV_ACCESS_REMOTE_ATOMIC
)

// Address is how a device names the first byte of mem.
func Address(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

// Memory is registered memory.
type Memory struct {
	LocalKey, RemoteKey uint32

	mr  *C.struct_ibv_mr
	pin runtime.Pinner // keeps Go memory alive and in place; it ignores other memory
}

// Register opens mem, which is not empty, to the device until Close.
func (d *Domain) Register(mem []byte, access Access) (*Memory, error) {
	m := new(Memory)
	m.pin.Pin(&mem[0])
	// Written thus, cgo checks only the bytes, and not a struct that they may lie in.
	mr, errno := C.xv_ibv_reg_mr(d.pd, unsafe.Pointer(&mem[0]), C.size_t(len(mem)), C.int(access))
	if mr == nil {
		m.pin.Unpin()
		return nil, cause(errno)
	}
	m.mr, m.LocalKey, m.RemoteKey = mr, uint32(mr.lkey), uint32(mr.rkey)
	return m, nil
}

// Close takes the memory back from the device.
func (m *Memory) Close() {
	C.xv_ibv_dereg_mr(m.mr) // fails only under a memory window, and we bind none
	m.pin.Unpin()
}

// Opcode is what a Work does.
type Opcode uint16

// The opcodes.
const (
	Send        Opcode = C.IBV_WR_SEND
	Write       Opcode = C.IBV_WR_RDMA_WRITE
	Read        Opcode = C.IBV_WR_RDMA_READ
	FetchAdd    Opcode = C.IBV_WR_ATOMIC_FETCH_AND_ADD
	CompareSwap Opcode = C.IBV_WR_ATOMIC_CMP_AND_SWP
)

// The flags of a Work.
const (
	// Signaled asks for a completion, which also stands for all earlier work.
	// Work that fails always has one.
	Signaled = C.IBV_SEND_SIGNALED
	// Inline copies the buffer during the post.
	Inline = C.IBV_SEND_INLINE
)

// Work is a work request with one buffer. It is laid out as struct xv_work.
type Work struct {
	ID, Addr, RemoteAddr, CompareAdd, Swap uint64
	Length, LocalKey, RemoteKey            uint32
	Opcode                                 Opcode
	Flags                                  uint16
}

var _ [C.sizeof_struct_xv_work]byte = [unsafe.Sizeof(Work{})]byte{}

// batch returns the start of work for C, and the rest.
func batch(work []Work) (first *C.struct_xv_work, n C.int, rest []Work) {
	count := min(len(work), C.XV_BATCH)
	return (*C.struct_xv_work)(unsafe.Pointer(&work[0])), C.int(count), work[count:]
}

// SRQ is a shared receive queue.
type SRQ struct{ srq *C.struct_ibv_srq }

// NewSRQ returns a shared receive queue for depth buffers.
func (d *Domain) NewSRQ(depth int) (*SRQ, error) {
	attr := C.struct_ibv_srq_init_attr{attr: C.struct_ibv_srq_attr{max_wr: C.uint32_t(depth), max_sge: 1}}
	srq, errno := C.xv_ibv_create_srq(d.pd, &attr)
	if srq == nil {
		return nil, cause(errno)
	}
	return &SRQ{srq}, nil
}

// Post offers buffers for messages.
func (q *SRQ) Post(work []Work) error {
	for len(work) > 0 {
		first, n, rest := batch(work)
		if result := C.xv_post_receive(q.srq, first, n); result != 0 {
			return syscall.Errno(result)
		}
		work = rest
	}
	return nil
}

// Close frees the queue, after its queue pairs.
func (q *SRQ) Close() { C.xv_ibv_destroy_srq(q.srq) }

// QP is a reliably connected queue pair. Its ID frees it.
type QP struct {
	Number    uint32
	MaxInline int

	qp *C.struct_ibv_qp
}

// Post starts work, in order.
func (q *QP) Post(work []Work) error {
	for len(work) > 0 {
		first, n, rest := batch(work)
		if result := C.xv_post_send(q.qp, first, n); result != 0 {
			return syscall.Errno(result)
		}
		work = rest
	}
	return nil
}

// SetRNRTimer tells the peer how long to wait when it finds no receive buffer,
// in the code of ibv_modify_qp(3).
func (q *QP) SetRNRTimer(code uint8) error {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS, min_rnr_timer: C.uint8_t(code)}
	result, errno := C.xv_ibv_modify_qp(q.qp, &attr, C.IBV_QP_STATE|C.IBV_QP_MIN_RNR_TIMER)
	return check(result, errno)
}

// SetAccess sets what the peer may do, whatever keys it has.
func (q *QP) SetAccess(access Access) error {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS, qp_access_flags: C.uint(access)}
	result, errno := C.xv_ibv_modify_qp(q.qp, &attr, C.IBV_QP_STATE|C.IBV_QP_ACCESS_FLAGS)
	return check(result, errno)
}

// Status is the outcome of a Work.
type Status int

// The outcomes that have a cause outside the device.
const (
	Success          Status = C.IBV_WC_SUCCESS
	LocalLength      Status = C.IBV_WC_LOC_LEN_ERR
	LocalProtection  Status = C.IBV_WC_LOC_PROT_ERR
	Flushed          Status = C.IBV_WC_WR_FLUSH_ERR
	BadResponse      Status = C.IBV_WC_BAD_RESP_ERR
	LocalAccess      Status = C.IBV_WC_LOC_ACCESS_ERR
	RemoteInvalid    Status = C.IBV_WC_REM_INV_REQ_ERR
	RemoteAccess     Status = C.IBV_WC_REM_ACCESS_ERR
	RemoteOperation  Status = C.IBV_WC_REM_OP_ERR
	RetriesExceeded  Status = C.IBV_WC_RETRY_EXC_ERR
	ReceiverNotReady Status = C.IBV_WC_RNR_RETRY_EXC_ERR
	RemoteAborted    Status = C.IBV_WC_REM_ABORT_ERR
	ResponseTimeout  Status = C.IBV_WC_RESP_TIMEOUT_ERR
)

// String is libibverbs's own wording.
func (s Status) String() string { return C.GoString(C.xv_ibv_wc_status_str(C.enum_ibv_wc_status(s))) }

// Completion reports on a Work. Length is that of a message received.
type Completion struct {
	ID         uint64
	Status     Status
	QP, Length uint32
}

// CQ is a completion queue with a channel of its own.
type CQ struct {
	cq    *C.struct_ibv_cq
	raw   *[32]C.struct_ibv_wc
	batch [32]Completion
}

// NewCQ returns a completion queue of at least depth entries.
func (c Context) NewCQ(depth int) (*CQ, error) {
	channel, errno := C.xv_ibv_create_comp_channel(c.c)
	if channel == nil {
		return nil, cause(errno)
	}
	cq, errno := C.xv_ibv_create_cq(c.c, C.int(depth), nil, channel, 0)
	if cq == nil {
		C.xv_ibv_destroy_comp_channel(channel)
		return nil, cause(errno)
	}
	q := &CQ{cq: cq, raw: new([32]C.struct_ibv_wc)}
	if err := syscall.SetNonblock(q.FD(), true); err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

// FD is readable from the first completion after an Arm until the next Arm.
func (q *CQ) FD() int { return int(q.cq.channel.fd) }

// Arm is described at FD.
func (q *CQ) Arm() error { return check(C.xv_arm(q.cq), nil) }

// Poll returns some completions, which are valid until it is next called.
func (q *CQ) Poll() ([]Completion, error) {
	n := int(C.ibv_poll_cq(q.cq, C.int(len(q.raw)), &q.raw[0]))
	if n < 0 {
		return nil, syscall.EIO
	}
	for i := range n {
		wc := &q.raw[i]
		q.batch[i] = Completion{ID: uint64(wc.wr_id), Status: Status(wc.status), QP: uint32(wc.qp_num), Length: uint32(wc.byte_len)}
	}
	return q.batch[:n], nil
}

// Close frees the queue, after its queue pairs.
func (q *CQ) Close() {
	channel := q.cq.channel
	C.xv_ibv_destroy_cq(q.cq)
	C.xv_ibv_destroy_comp_channel(channel)
}
