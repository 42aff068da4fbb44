//go:build provider

package main

// The calls from C. Each converts its arguments and calls one method.

// #include "provider.h"
import "C"

import (
	"errors"
	"net/netip"
	"time"
	"unsafe"
)

// status returns 0 or a negative error number. The sentence, for which the number
// has no room, goes to the log.
func status(err error) C.int {
	if err == nil {
		return 0
	}
	if bare, ok := err.(errno); ok { //nolint:errorlint // only a bare number has no sentence
		return -C.int(bare)
	}
	severity := uint32(failure)
	if _, callersMistake := errors.AsType[*refusal](err); callersMistake {
		severity = warning
	}
	logLine(severity, err.Error())
	return -C.int(errnoOf(err))
}

func counted(n int, err error) C.ssize_t {
	if err != nil {
		return C.ssize_t(status(err))
	}
	return C.ssize_t(n)
}

func opened(o descriptor, goSide closer, err error) C.int {
	if err == nil {
		o.handle = C.uintptr_t(handles.add(goSide))
	}
	return status(err)
}

func milliseconds(timeout C.int) time.Duration { return time.Duration(timeout) * time.Millisecond }

// addresses returns an info's source and destination. The source is always valid.
func addresses(info *C.struct_fi_info) (src, dest netip.AddrPort) {
	src = parseSockaddr(cBytes(info.src_addr, info.src_addrlen))
	if !src.IsValid() {
		src = netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
		if info.addr_format == C.FI_SOCKADDR_IN6 {
			src = netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
		}
	}
	return src, parseSockaddr(cBytes(info.dest_addr, info.dest_addrlen))
}

// giveAddress copies as much as fits, sets size to the whole, and reports whether all fitted.
func giveAddress(addr netip.AddrPort, out unsafe.Pointer, size *C.size_t) bool {
	b := sockaddr(addr)
	n := copy(cBytes(out, *size), b)
	*size = C.size_t(len(b))
	return n == len(b)
}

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

//export xfabOpenFabric
func xfabOpenFabric(o *C.struct_xfab_object) C.int { return opened(o, new(fabricObject), nil) }

//export xfabOpenDomain
func xfabOpenDomain(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info) C.int {
	src, _ := addresses(info)
	mode := info.domain_attr.mr_mode
	d := newDomain(object[*fabricObject](parent), src.Addr().Is6())
	d.ownKeys = mode&(C.XFAB_MR_BASIC|C.FI_MR_PROV_KEY) != 0
	d.virtual = mode&(C.XFAB_MR_BASIC|C.FI_MR_VIRT_ADDR) != 0
	return opened(o, d, nil)
}

//export xfabOpenAV
func xfabOpenAV(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, newAddressVector(object[*domain](parent)), nil)
}

//export xfabOpenCQ
func xfabOpenCQ(o *C.struct_xfab_object, parent C.uintptr_t, entrySize C.size_t) C.int {
	return opened(o, newCompletionQueue(object[*domain](parent), int(entrySize)), nil)
}

//export xfabOpenEQ
func xfabOpenEQ(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, newEventQueue(object[*fabricObject](parent)), nil)
}

//export xfabOpenListener
func xfabOpenListener(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info) C.int {
	src, _ := addresses(info)
	l, err := newListener(object[*fabricObject](parent), o, src)
	return opened(o, l, err)
}

//export xfabOpenEndpoint
func xfabOpenEndpoint(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info, connected C.bool) C.int {
	src, dest := addresses(info)
	e := newEndpoint(object[*domain](parent), o, uint64(info.caps))
	if connected {
		return opened(o, e, e.openConnected(src, dest, uintptr(unsafe.Pointer(info.handle))))
	}
	return opened(o, e, e.openUnconnected(src))
}

//export xfabRegister
func xfabRegister(o *C.struct_xfab_object, parent C.uintptr_t, buf unsafe.Pointer, size C.size_t, access C.uint64_t, key *C.uint64_t) C.int {
	r, err := object[*domain](parent).register(cBytes(buf, size), uint64(access), uint64(*key))
	if err == nil {
		*key = C.uint64_t(r.key)
	}
	return opened(o, r, err)
}

//export xfabClose
func xfabClose(handle C.uintptr_t) C.int {
	o := object[closer](handle)
	if err := o.close(); err != nil {
		return status(err)
	}
	switch queue := o.(type) {
	case *completionQueue:
		C.free(queue.errData)
	case *eventQueue:
		C.free(queue.errData)
	}
	handles.remove(uintptr(handle))
	return 0
}

//export xfabBind
func xfabBind(handle, to C.uintptr_t, flags C.uint64_t) C.int {
	switch o := object[closer](handle).(type) {
	case *endpoint:
		return status(o.bind(object[closer](to), uint64(flags)))
	case *listener:
		return status(o.bind(object[closer](to)))
	}
	return status(eNoSys)
}

//export xfabEnable
func xfabEnable(handle C.uintptr_t) C.int { return status(object[*endpoint](handle).enable()) }

//export xfabFamily
func xfabFamily(handle C.uintptr_t) C.int {
	if object[*addressVector](handle).domain.ipv6 {
		return C.AF_INET6
	}
	return C.AF_INET
}

//export xfabInsert
func xfabInsert(handle C.uintptr_t, addrs unsafe.Pointer, count C.size_t, out *C.fi_addr_t, errs *C.int) C.int {
	if addrs == nil && count > 0 {
		return status(eInvalid)
	}
	av, size, inserted := object[*addressVector](handle), C.xfab_address_size(xfabFamily(handle)), C.int(0)
	for i := range count {
		index, err := av.insert(parseSockaddr(cBytes(unsafe.Add(addrs, i*size), size)))
		if out != nil {
			unsafe.Slice(out, count)[i] = C.fi_addr_t(index)
		}
		if code := status(err); errs != nil {
			unsafe.Slice(errs, count)[i] = -code
		}
		if err == nil {
			inserted++
		}
	}
	return inserted
}

//export xfabRemove
func xfabRemove(handle C.uintptr_t, indexes *C.fi_addr_t, count C.size_t) C.int {
	if indexes == nil && count > 0 {
		return status(eInvalid)
	}
	return status(object[*addressVector](handle).remove(unsafe.Slice((*uint64)(indexes), count)))
}

//export xfabLookup
func xfabLookup(handle C.uintptr_t, index C.fi_addr_t, out unsafe.Pointer, size *C.size_t) C.int {
	addr, err := object[*addressVector](handle).lookup(uint64(index))
	if err == nil {
		giveAddress(addr, out, size)
	}
	return status(err)
}

//export xfabName
func xfabName(handle C.uintptr_t, ofPeer C.bool, out unsafe.Pointer, size *C.size_t) C.int {
	var addr netip.AddrPort
	switch o := object[closer](handle).(type) {
	case *listener:
		addr = o.host.name
	case *endpoint:
		if addr = o.channel.host.name; ofPeer {
			addr = o.peerName()
		}
	}
	switch {
	case !addr.IsValid():
		return status(eNotConnected)
	case !giveAddress(addr, out, size):
		return status(eTooSmall)
	}
	return 0
}

//export xfabListen
func xfabListen(handle C.uintptr_t) C.int { return status(object[*listener](handle).listen()) }

//export xfabConnect
func xfabConnect(handle C.uintptr_t, addr unsafe.Pointer, addrSize C.size_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(object[*endpoint](handle).connect(parseSockaddr(cBytes(addr, addrSize)), cBytes(data, size)))
}

//export xfabAccept
func xfabAccept(handle C.uintptr_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(object[*endpoint](handle).accept(cBytes(data, size)))
}

//export xfabReject
func xfabReject(ticket C.uintptr_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(reject(uintptr(ticket), cBytes(data, size)))
}

//export xfabShutdown
func xfabShutdown(handle C.uintptr_t) C.int { return status(object[*endpoint](handle).shutdown()) }

//export xfabPost
func xfabPost(handle C.uintptr_t, r *C.struct_xfab_request) C.ssize_t {
	return counted(0, object[*endpoint](handle).post(&request{
		what: uint64(r.what), flags: uint64(r.flags), buf: cBytes(r.buf, min(r.len, 1<<47)),
		peer: uint64(r.peer), context: uintptr(r.context),
		tag: uint64(r.tag), ignore: uint64(r.ignore), data: uint64(r.data),
		addr: uint64(r.addr), key: uint64(r.key),
		operand: uint64(r.operand), expect: uint64(r.expect), swap: bool(r.swap),
	}))
}

//export xfabCancel
func xfabCancel(handle, context C.uintptr_t) C.ssize_t {
	return counted(0, object[*endpoint](handle).cancel(uintptr(context)))
}

// entryBytes views a completion as C does.
func entryBytes(e *cqEntry) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(e)), unsafe.Sizeof(*e))
}

var _ [C.sizeof_struct_fi_cq_tagged_entry]byte = [unsafe.Sizeof(cqEntry{})]byte{}

//export xfabReadCQ
func xfabReadCQ(handle C.uintptr_t, buf unsafe.Pointer, count C.size_t, from *C.fi_addr_t, timeout C.int) C.ssize_t {
	cq := object[*completionQueue](handle)
	count = min(count, maxPosted)
	var sources []uint64
	if from != nil {
		sources = unsafe.Slice((*uint64)(from), count)
	}
	return counted(cq.read(cBytes(buf, count*C.size_t(cq.entrySize)), sources, milliseconds(timeout)))
}

//export xfabReadCQError
func xfabReadCQError(handle C.uintptr_t, out *C.struct_fi_cq_err_entry, sized C.bool) C.ssize_t {
	cq := object[*completionQueue](handle)
	return counted(1, cq.readError(func(entry *cqEntry, overflow int, err error) {
		copy(cBytes(unsafe.Pointer(out), C.sizeof_struct_fi_cq_tagged_entry), entryBytes(entry))
		sentence := err.Error()
		sentence = sentence[:min(len(sentence), C.XFAB_ERR_DATA_SIZE-1)]
		out.olen, out.err, out.prov_errno = C.size_t(overflow), C.int(errnoOf(err)), remember(sentence)
		giveErrData(append([]byte(sentence), 0), &cq.errData, &out.err_data, &out.err_data_size, sized)
		if sized { // a short buffer still gets a string
			cBytes(out.err_data, out.err_data_size)[out.err_data_size-1] = 0
		}
	}))
}

//export xfabSignal
func xfabSignal(handle C.uintptr_t) C.int {
	object[*completionQueue](handle).signal()
	return 0
}

// giveOwner fills the fid and context with which every event starts. Neither is
// stored as a pointer: the memory holds rubbish, which Go's write barrier would read.
func giveOwner(out unsafe.Pointer, owner descriptor, second uintptr) {
	*(*[2]uintptr)(out) = [2]uintptr{uintptr(unsafe.Pointer(owner)), second}
}

//export xfabReadEQ
func xfabReadEQ(handle C.uintptr_t, kind *C.uint32_t, buf unsafe.Pointer, size C.size_t, timeout C.int, peek C.bool) C.ssize_t {
	const header = C.sizeof_struct_fi_eq_cm_entry
	if size < header {
		return counted(0, eTooSmall)
	}
	n := header
	err := object[*eventQueue](handle).read(milliseconds(timeout), bool(peek), func(ev *event) error {
		var info *C.struct_fi_info
		if r := ev.request; r != nil {
			from := sockaddr(r.from)
			if info = C.xfab_request_info(ev.owner, unsafe.Pointer(&from[0]), C.size_t(len(from))); info == nil {
				return eNoMemory
			}
			info.handle = (*C.struct_fid)(cPointer(r.ticket))
		}
		*kind = C.uint32_t(ev.kind)
		giveOwner(buf, ev.owner, uintptr(unsafe.Pointer(info)))
		n += copy(cBytes(buf, size)[header:], ev.data)
		return nil
	})
	return counted(n, err)
}

//export xfabReadEQError
func xfabReadEQError(handle C.uintptr_t, out *C.struct_fi_eq_err_entry, sized C.bool) C.ssize_t {
	eq := object[*eventQueue](handle)
	return counted(C.sizeof_struct_fi_eq_err_entry, eq.readError(func(ev *event) {
		fid := (*C.struct_fid)(unsafe.Pointer(ev.owner))
		giveOwner(unsafe.Pointer(out), ev.owner, *(*uintptr)(unsafe.Pointer(&fid.context)))
		out.data, out.err, out.prov_errno = 0, C.int(errnoOf(ev.err)), remember(ev.err.Error())
		giveErrData(ev.data, &eq.errData, &out.err_data, &out.err_data_size, sized)
	}))
}
