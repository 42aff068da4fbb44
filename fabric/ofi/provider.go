//go:build ofi && linux && cgo

package ofi

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"unsafe"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// maxName bounds a fabric address.
	maxName = 255
	// contextSize is the room that a provider may use of an operation's context.
	contextSize = C.sizeof_struct_fi_context2
	// maxOperations bounds those posted at once, if the provider's queue does not.
	maxOperations = 2048
)

// provider is an open libfabric endpoint, with its domain, queue and address vector.
type provider struct {
	c *C.struct_xf_endpoint

	// title is the provider's full name, such as "tcp;ofi_rxm".
	title, device string
	// name is the fabric address.
	name                 []byte
	sendQueue, recvQueue int
	maxSize              int
	virtualAddresses     bool
	waitFD               int // or -1
}

// openProvider opens the endpoint. bind is for a provider that runs over IP.
// For cxi, it completes p with the VNI and the service.
func openProvider(p *profile, bind netip.Addr) (*provider, error) {
	request := C.struct_xf_request{
		provider: C.CString(p.provider), basic: C.bool(p.basic), wait_fd: C.bool(p.waitFD),
		registers: C.bool(!p.overIP), gni: C.bool(p.gni), cxi: C.bool(p.cxi), efa: C.bool(p.efa),
		has_cookie: C.bool(p.hasCookie), cookie: C.uint32_t(p.cookie), service: C.uint32_t(p.service), cq_size: 2 * maxOperations,
	}
	defer C.free(unsafe.Pointer(request.provider))
	if p.domain != "" {
		request.domain = C.CString(p.domain)
		defer C.free(unsafe.Pointer(request.domain))
	}
	if bind.IsValid() {
		request.node = C.CString(bind.String())
		defer C.free(unsafe.Pointer(request.node))
	}
	if p.gni && p.hasCookie && !bool(C.xf_cookie_granted(request.cookie)) {
		return nil, cookieNotGranted(p)
	}

	f := &provider{c: (*C.struct_xf_endpoint)(C.calloc(1, C.sizeof_struct_xf_endpoint))}
	err := check(C.xf_open(f.c, &request))
	step := C.GoString(f.c.step)
	if p.cxi {
		p.cookie, p.service, p.hasCookie = uint32(request.cookie), uint32(request.service), request.cookie != 0
	}
	if err == nil {
		step, err = "fi_getname", f.describe()
	}
	if err == nil {
		return f, nil
	}
	_ = f.close() // the first error says more
	if errors.Is(err, errNoData) && step == "fi_getinfo" {
		return nil, notOffered(p)
	}
	if p.cxi && step == "fi_domain" && (errors.Is(err, errInvalid) || errors.Is(err, errNoSystem)) {
		return nil, vniNotGranted(p)
	}
	return nil, transport.Faultf(transport.ErrUnsupported, "%s failed on the provider %q of %s: %v", step, p.provider, describeLibrary(), err).
		Try("FI_LOG_LEVEL=warn shows the provider's reason")
}

func (f *provider) describe() error {
	info := f.c.info
	f.title, f.device = C.GoString(info.fabric_attr.prov_name), C.GoString(info.domain_attr.name)
	f.sendQueue = int(min(info.tx_attr.size, maxOperations))
	f.recvQueue = int(min(info.rx_attr.size, maxOperations))
	f.maxSize = int(min(info.ep_attr.max_msg_size, 1<<30))
	f.virtualAddresses, f.waitFD = bool(f.c.virtual_addresses), int(f.c.wait_fd)
	f.name = make([]byte, maxName)
	n := C.xf_name(f.c, unsafe.Pointer(&f.name[0]), maxName)
	f.name = f.name[:max(n, 0)]
	return check(n)
}

// stop closes the endpoint alone. After it, no provider but gni touches a buffer.
func (f *provider) stop() error { return check(C.xf_close_endpoint(f.c)) }

func (f *provider) close() error {
	defer C.free(unsafe.Pointer(f.c))
	return check(C.xf_close(f.c))
}

// fabricAddr is an entry of the address vector.
type fabricAddr uint64

func (f *provider) insert(name []byte) (fabricAddr, error) {
	// A provider reads as many bytes as the name itself claims to have.
	var padded [maxName + 1]byte
	copy(padded[:], name)
	var addr C.fi_addr_t
	err := check(C.xf_insert(f.c, unsafe.Pointer(&padded), &addr))
	return fabricAddr(addr), err
}

func (f *provider) remove(addr fabricAddr) error { return check(C.xf_remove(f.c, C.fi_addr_t(addr))) }

// registration is memory that the provider knows.
type registration struct {
	mr   *C.struct_fid_mr
	desc uintptr
	key  uint64
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// register opens pinned memory to peers with the given rights, or with none to
// this side's own operations. It needs no lock.
func (f *provider) register(start uintptr, size int, rights region.Access) (registration, error) {
	var access C.uint64_t
	if rights&(region.Read|region.Atomic) != 0 {
		access |= C.FI_REMOTE_READ
	}
	if rights&(region.Write|region.Atomic) != 0 {
		access |= C.FI_REMOTE_WRITE
	}
	if access == 0 {
		access = C.FI_SEND | C.FI_RECV | C.FI_READ | C.FI_WRITE
	}
	// Where the key is ours to choose, it has 32 bits, and cxi keeps the lowest
	// for a scarce kind. It is random, so that only its holder knows it.
	const firstKey, tries = 1 << 10, 8
	var m C.struct_xf_memory
	err := error(errKeyTaken)
	for try := 0; try < tries && errors.Is(err, errKeyTaken); try++ {
		key := firstKey + rand.Uint32N(math.MaxUint32-firstKey)
		err = check(C.xf_register(f.c, C.uintptr_t(start), C.size_t(size), access, C.uint64_t(key), &m))
	}
	if err != nil {
		return registration{}, transport.Faultf(transport.ErrLimit, "%s cannot register %d bytes: %v", f.title, size, err).
			Try("raise the limit on locked memory (ulimit -l), or keep fewer regions open")
	}
	return registration{m.mr, uintptr(m.desc), uint64(m.key)}, nil
}

func (r registration) close() error {
	if r.mr == nil {
		return nil
	}
	return check(C.xf_deregister(r.mr))
}

// verb is a kind of operation.
type verb C.enum_xf_verb

const (
	verbSend        verb = C.XF_SEND
	verbRecv        verb = C.XF_RECV
	verbWrite       verb = C.XF_WRITE
	verbRead        verb = C.XF_READ
	verbFetchAdd    verb = C.XF_FETCH_ADD
	verbCompareSwap verb = C.XF_COMPARE_SWAP
)

// handle spares the frequent calls cgo's check of a pointer.
func (f *provider) handle() C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(f.c))) }

// post starts an operation on the first n bytes of s. It returns 0 for success.
func (f *provider) post(v verb, s *slot, n int, peer fabricAddr, addr, key uint64) errno {
	result := C.xf_post(f.handle(), C.enum_xf_verb(v), C.uintptr_t(s.context), C.uintptr_t(addressOf(s.data)), C.size_t(n),
		C.uintptr_t(s.desc), C.fi_addr_t(peer), C.uint64_t(addr), C.uint64_t(key))
	if errno(-result) == errInterrupted {
		return errAgain
	}
	return errno(-result)
}

// cancel ends the operation in s, unless that has begun.
func (f *provider) cancel(s *slot) { C.xf_cancel(f.c, C.uintptr_t(s.context)) }

// eventError takes the next error from the event queue, if there is one.
func (f *provider) eventError() error { return check(C.xf_event(f.handle())) }

// poll makes progress, and returns how many results wait for completion to take them.
func (f *provider) poll() (int, error) {
	n := C.xf_poll(f.handle())
	return int(max(n, 0)), check(n)
}

func (f *provider) completion(i int) (context uintptr, n int, err error) {
	done := &f.c.done[i]
	if done.err != 0 {
		err = errno(done.err)
		if detail := C.GoString(&f.c.detail[0]); detail != "" {
			err = fmt.Errorf("%w (%s)", err, detail)
		}
	}
	return uintptr(done.context), int(done.len), err
}

// mayWait reports whether the wait descriptor will tell of all further work.
func (f *provider) mayWait() bool { return C.xf_trywait(f.c) == 0 }
