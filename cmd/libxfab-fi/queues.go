//go:build provider

package main

// The calls from queues.c.

// #include "provider.h"
import "C"

import (
	"time"
	"unsafe"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/provider"
)

func milliseconds(timeout C.int) time.Duration { return time.Duration(timeout) * time.Millisecond }

// giveErrData fills err_data: the caller's buffer if there is one, or else the
// queue's, which an entry that is used again still names.
func giveErrData(data []byte, own *unsafe.Pointer, out *unsafe.Pointer, size *C.size_t, sized C.bool) {
	if sized && *size > 0 && *out != nil && *out != *own {
		*size = C.size_t(copy(cBytes(*out, *size), data))
		return
	}
	C.free(*own)
	*own = nil
	if len(data) > 0 {
		*own = C.CBytes(data)
	}
	*(*uintptr)(unsafe.Pointer(out)) = uintptr(*own)
	if sized {
		*size = C.size_t(len(data))
	}
}

//export xfabOpenCQ
func xfabOpenCQ(o *C.struct_xfab_object, parent C.uintptr_t, entrySize C.size_t) C.int {
	return opened(o, provider.NewCompletionQueue(object[*provider.Domain](parent), int(entrySize)), nil)
}

//export xfabOpenEQ
func xfabOpenEQ(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, provider.NewEventQueue(object[*provider.Fabric](parent)), nil)
}

//export xfabOpenCounter
func xfabOpenCounter(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, provider.NewCounter(object[*provider.Domain](parent)), nil)
}

//export xfabWaitFD
func xfabWaitFD(handle C.uintptr_t, out *C.int) C.int {
	fd, err := object[provider.Waitable](handle).WaitFD()
	*out = C.int(fd)
	return status(err)
}

//export xfabTryWait
func xfabTryWait(handle C.uintptr_t) C.int {
	return status(object[provider.Waitable](handle).TryWait())
}

//export xfabReadCQ
func xfabReadCQ(handle C.uintptr_t, buf unsafe.Pointer, count C.size_t, from *C.fi_addr_t, timeout C.int) C.ssize_t {
	cq := object[*provider.CompletionQueue](handle)
	count = min(count, fi.MaxPosted)
	var sources []uint64
	if from != nil {
		sources = unsafe.Slice((*uint64)(from), count)
	}
	return counted(cq.Read(cBytes(buf, count*C.size_t(cq.EntrySize())), sources, milliseconds(timeout)))
}

//export xfabReadCQError
func xfabReadCQError(handle C.uintptr_t, out *C.struct_fi_cq_err_entry, sized C.bool) C.ssize_t {
	cq := object[*provider.CompletionQueue](handle)
	return counted(1, cq.ReadError(func(entry *fi.CQEntry, overflow int, err error) {
		copy(cBytes(unsafe.Pointer(out), C.sizeof_struct_fi_cq_tagged_entry), entry.Bytes())
		sentence := err.Error()
		sentence = sentence[:min(len(sentence), C.XFAB_ERR_DATA_SIZE-1)]
		out.olen, out.err, out.prov_errno = C.size_t(overflow), C.int(fi.ErrnoOf(err)), remember(sentence)
		giveErrData(append([]byte(sentence), 0), &cq.ErrData, &out.err_data, &out.err_data_size, sized)
		if sized { // a short buffer still gets a string
			cBytes(out.err_data, out.err_data_size)[out.err_data_size-1] = 0
		}
	}))
}

//export xfabSignal
func xfabSignal(handle C.uintptr_t) C.int {
	object[*provider.CompletionQueue](handle).Signal()
	return 0
}

// giveOwner fills the fid and context with which every event starts. Neither is
// stored as a pointer: the memory holds rubbish, which Go's write barrier would read.
func giveOwner(out unsafe.Pointer, owner fi.Pointer, second uintptr) {
	*(*[2]uintptr)(out) = [2]uintptr{uintptr(owner), second}
}

//export xfabReadEQ
func xfabReadEQ(handle C.uintptr_t, kind *C.uint32_t, buf unsafe.Pointer, size C.size_t, timeout C.int, peek C.bool) C.ssize_t {
	const header = C.sizeof_struct_fi_eq_cm_entry
	var n int
	err := object[*provider.EventQueue](handle).Read(milliseconds(timeout), bool(peek), func(ev *provider.Event) error {
		*kind = C.uint32_t(ev.Kind)
		switch {
		case ev.Owner == nil && size >= C.size_t(len(ev.Data)):
			n = copy(cBytes(buf, size), ev.Data)
			return nil
		case ev.Owner == nil, size < header:
			return fi.ErrTooSmall
		}
		var info *C.struct_fi_info
		if r := ev.Request; r != nil {
			from := fi.Sockaddr(r.From)
			if info = C.xfab_request_info((*C.struct_xfab_object)(ev.Owner), unsafe.Pointer(&from[0]), C.size_t(len(from))); info == nil {
				return fi.ErrNoMemory
			}
			info.handle = (*C.struct_fid)(r.Handle)
		}
		giveOwner(buf, ev.Owner, uintptr(unsafe.Pointer(info)))
		n = header + copy(cBytes(buf, size)[header:], ev.Data)
		return nil
	})
	return counted(n, err)
}

//export xfabReadEQError
func xfabReadEQError(handle C.uintptr_t, out *C.struct_fi_eq_err_entry, sized C.bool) C.ssize_t {
	eq := object[*provider.EventQueue](handle)
	return counted(C.sizeof_struct_fi_eq_err_entry, eq.ReadError(func(ev *provider.Event) {
		fid := (*C.struct_fid)(ev.Owner)
		giveOwner(unsafe.Pointer(out), ev.Owner, *(*uintptr)(unsafe.Pointer(&fid.context)))
		out.data, out.err, out.prov_errno = 0, C.int(fi.ErrnoOf(ev.Err)), remember(ev.Err.Error())
		giveErrData(ev.Data, &eq.ErrData, &out.err_data, &out.err_data_size, sized)
	}))
}

//export xfabWriteEQ
func xfabWriteEQ(handle C.uintptr_t, kind C.uint32_t, buf unsafe.Pointer, size C.size_t) C.ssize_t {
	return counted(int(size), object[*provider.EventQueue](handle).Write(uint32(kind), cBytes(buf, min(size, 1<<47))))
}

//export xfabReadCounter
func xfabReadCounter(handle C.uintptr_t, failures C.bool) C.uint64_t {
	return C.uint64_t(object[*provider.Counter](handle).Read(bool(failures)))
}

//export xfabCount
func xfabCount(handle C.uintptr_t, failures C.bool, n C.uint64_t, set C.bool) C.int {
	object[*provider.Counter](handle).Add(bool(failures), uint64(n), bool(set))
	return 0
}

//export xfabWaitCounter
func xfabWaitCounter(handle C.uintptr_t, threshold C.uint64_t, timeout C.int) C.int {
	return status(object[*provider.Counter](handle).Wait(uint64(threshold), milliseconds(timeout)))
}

//export xfabOpenPollSet
func xfabOpenPollSet(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, provider.NewPollSet(object[*provider.Domain](parent)), nil)
}

//export xfabPollAdd
func xfabPollAdd(handle, member, context C.uintptr_t) C.int {
	return status(object[*provider.PollSet](handle).Add(object[provider.Object](member), uintptr(context)))
}

//export xfabPollRemove
func xfabPollRemove(handle, member C.uintptr_t) C.int {
	return status(object[*provider.PollSet](handle).Remove(object[provider.Object](member)))
}

//export xfabPoll
func xfabPoll(handle C.uintptr_t, contexts *C.uintptr_t, count C.int) C.int {
	return C.int(object[*provider.PollSet](handle).Poll(unsafe.Slice((*uintptr)(unsafe.Pointer(contexts)), count)))
}
