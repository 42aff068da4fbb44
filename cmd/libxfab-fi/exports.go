//go:build provider

package main

// The calls from C. Each converts its arguments and calls one method.

// #include "provider.h"
import "C"

import (
	"errors"
	"net/netip"
	"unsafe"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/provider"
)

// status returns 0 or a negative error number. The sentence, for which the number
// has no room, goes to the log.
func status(err error) C.int {
	if err == nil {
		return 0
	}
	if bare, ok := err.(fi.Errno); ok { //nolint:errorlint // only a bare number has no sentence
		return -C.int(bare)
	}
	severity := uint32(C.XFAB_FAILURE)
	if _, callersMistake := errors.AsType[*fi.CallError](err); callersMistake {
		severity = C.XFAB_WARNING
	}
	logLine(severity, err.Error())
	return -C.int(fi.ErrnoOf(err))
}

func counted(n int, err error) C.ssize_t {
	if err != nil {
		return C.ssize_t(status(err))
	}
	return C.ssize_t(n)
}

func opened(o *C.struct_xfab_object, goSide provider.Object, err error) C.int {
	if err == nil {
		o.handle = C.uintptr_t(handles.add(goSide))
	}
	return status(err)
}

// addresses returns an info's source and destination. The source is always valid.
func addresses(info *C.struct_fi_info) (src, dest netip.AddrPort) {
	src = fi.ParseSockaddr(cBytes(info.src_addr, info.src_addrlen))
	if !src.IsValid() {
		src = netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
		if info.addr_format == C.FI_SOCKADDR_IN6 {
			src = netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
		}
	}
	return src, fi.ParseSockaddr(cBytes(info.dest_addr, info.dest_addrlen))
}

// giveAddress copies as much as fits, sets size to the whole, and reports whether all fitted.
func giveAddress(addr netip.AddrPort, out unsafe.Pointer, size *C.size_t) bool {
	b := fi.Sockaddr(addr)
	n := copy(cBytes(out, *size), b)
	*size = C.size_t(len(b))
	return n == len(b)
}

//export xfabOpenFabric
func xfabOpenFabric(o *C.struct_xfab_object) C.int { return opened(o, new(provider.Fabric), nil) }

//export xfabOpenDomain
func xfabOpenDomain(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info) C.int {
	src, _ := addresses(info)
	mode := info.domain_attr.mr_mode
	ownKeys, virtual := mode&(C.XFAB_MR_BASIC|C.FI_MR_PROV_KEY) != 0, mode&(C.XFAB_MR_BASIC|C.FI_MR_VIRT_ADDR) != 0
	d := provider.NewDomain(object[*provider.Fabric](parent), src.Addr().Is6(), ownKeys, virtual)
	d.ManualProgress = info.domain_attr.data_progress == C.FI_PROGRESS_MANUAL
	return opened(o, d, nil)
}

//export xfabOpenAV
func xfabOpenAV(o *C.struct_xfab_object, parent C.uintptr_t) C.int {
	return opened(o, provider.NewAddressVector(object[*provider.Domain](parent)), nil)
}

//export xfabOpenListener
func xfabOpenListener(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info) C.int {
	src, _ := addresses(info)
	l, err := provider.NewListener(object[*provider.Fabric](parent), unsafe.Pointer(o), src)
	return opened(o, l, err)
}

//export xfabOpenEndpoint
func xfabOpenEndpoint(o *C.struct_xfab_object, parent C.uintptr_t, info *C.struct_fi_info, connected C.bool) C.int {
	src, dest := addresses(info)
	e := provider.NewEndpoint(object[*provider.Domain](parent), unsafe.Pointer(o), uint64(info.caps))
	e.OrderAtomics = info.tx_attr != nil && info.tx_attr.msg_order&C.XFAB_ATOMIC_ORDER != 0
	if connected {
		return opened(o, e, e.OpenConnected(src, dest, unsafe.Pointer(info.handle)))
	}
	return opened(o, e, e.OpenUnconnected(src))
}

//export xfabRegister
func xfabRegister(o *C.struct_xfab_object, parent C.uintptr_t, buf unsafe.Pointer, size C.size_t, access C.uint64_t, key *C.uint64_t) C.int {
	r, err := object[*provider.Domain](parent).Register(cBytes(buf, size), uint64(access), uint64(*key))
	if err == nil {
		*key = C.uint64_t(r.Key)
	}
	return opened(o, r, err)
}

//export xfabClose
func xfabClose(handle C.uintptr_t) C.int {
	o := object[provider.Object](handle)
	if err := o.Close(); err != nil {
		return status(err)
	}
	switch queue := o.(type) {
	case *provider.CompletionQueue:
		C.free(queue.ErrData)
	case *provider.EventQueue:
		C.free(queue.ErrData)
	}
	handles.Remove(uintptr(handle))
	return 0
}

//export xfabBind
func xfabBind(handle, to C.uintptr_t, flags C.uint64_t) C.int {
	switch o := object[provider.Object](handle).(type) {
	case *provider.Endpoint:
		return status(o.Bind(object[provider.Object](to), uint64(flags)))
	case *provider.Listener:
		return status(o.Bind(object[provider.Object](to)))
	}
	return status(fi.ErrNoSys)
}

//export xfabEnable
func xfabEnable(handle C.uintptr_t) C.int { return status(object[*provider.Endpoint](handle).Enable()) }

//export xfabMinMultiRecv
func xfabMinMultiRecv(handle C.uintptr_t, to C.ssize_t) C.ssize_t {
	return C.ssize_t(object[*provider.Endpoint](handle).MinMultiRecv(int(to)))
}

//export xfabFamily
func xfabFamily(handle C.uintptr_t) C.int {
	if object[*provider.AddressVector](handle).IPv6() {
		return C.AF_INET6
	}
	return C.AF_INET
}

//export xfabInsert
func xfabInsert(handle C.uintptr_t, addrs unsafe.Pointer, count C.size_t, out *C.fi_addr_t, errs *C.int) C.int {
	if addrs == nil && count > 0 {
		return status(fi.ErrInvalid)
	}
	av, size, inserted := object[*provider.AddressVector](handle), C.xfab_address_size(xfabFamily(handle)), C.int(0)
	for i := range count {
		index, err := av.Insert(fi.ParseSockaddr(cBytes(unsafe.Add(addrs, i*size), size)))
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
		return status(fi.ErrInvalid)
	}
	return status(object[*provider.AddressVector](handle).Remove(unsafe.Slice((*uint64)(indexes), count)))
}

//export xfabLookup
func xfabLookup(handle C.uintptr_t, index C.fi_addr_t, out unsafe.Pointer, size *C.size_t) C.int {
	addr, err := object[*provider.AddressVector](handle).Lookup(uint64(index))
	if err == nil {
		giveAddress(addr, out, size)
	}
	return status(err)
}

//export xfabName
func xfabName(handle C.uintptr_t, ofPeer C.bool, out unsafe.Pointer, size *C.size_t) C.int {
	var addr netip.AddrPort
	switch o := object[provider.Object](handle).(type) {
	case *provider.Listener:
		addr = o.Name()
	case *provider.Endpoint:
		if addr = o.Name(); ofPeer {
			addr = o.PeerName()
		}
	}
	switch {
	case !addr.IsValid():
		return status(fi.ErrNotConnected)
	case !giveAddress(addr, out, size):
		return status(fi.ErrTooSmall)
	}
	return 0
}

//export xfabSetName
func xfabSetName(handle C.uintptr_t, addr unsafe.Pointer, size C.size_t) C.int {
	return status(object[*provider.Listener](handle).SetName(fi.ParseSockaddr(cBytes(addr, size))))
}

//export xfabListen
func xfabListen(handle C.uintptr_t) C.int { return status(object[*provider.Listener](handle).Listen()) }

//export xfabConnect
func xfabConnect(handle C.uintptr_t, addr unsafe.Pointer, addrSize C.size_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(object[*provider.Endpoint](handle).Connect(fi.ParseSockaddr(cBytes(addr, addrSize)), cBytes(data, size)))
}

//export xfabAccept
func xfabAccept(handle C.uintptr_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(object[*provider.Endpoint](handle).Accept(cBytes(data, size)))
}

//export xfabReject
func xfabReject(handle C.uintptr_t, data unsafe.Pointer, size C.size_t) C.int {
	return status(provider.Reject(cPointer(uintptr(handle)), cBytes(data, size)))
}

//export xfabShutdown
func xfabShutdown(handle C.uintptr_t) C.int {
	return status(object[*provider.Endpoint](handle).Shutdown())
}

//export xfabPost
func xfabPost(handle C.uintptr_t, r *C.struct_xfab_request) C.ssize_t {
	return counted(0, object[*provider.Endpoint](handle).Post(&provider.Request{
		What: uint64(r.what), Flags: uint64(r.flags), Buf: cBytes(r.buf, min(r.len, 1<<47)),
		Peer: uint64(r.peer), Context: uintptr(r.context),
		Tag: uint64(r.tag), Ignore: uint64(r.ignore), Data: uint64(r.data),
		Addr: uint64(r.addr), Key: uint64(r.key),
		Atomic: provider.Atomic{Op: fi.Op(r.op), Size: uint8(r.size), Signed: bool(r.is_signed), Operand: uint64(r.operand), Compare: uint64(r.compare)},
	}))
}

//export xfabCancel
func xfabCancel(handle, context C.uintptr_t) C.ssize_t {
	return counted(0, object[*provider.Endpoint](handle).Cancel(uintptr(context)))
}
