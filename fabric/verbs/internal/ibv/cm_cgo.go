//go:build verbs && linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"
)

// Channel carries the connection manager's events.
type Channel struct{ ch *C.struct_rdma_event_channel }

// NewChannel returns a channel whose Next never blocks.
func NewChannel() (*Channel, error) {
	ch, errno := C.xv_rdma_create_event_channel()
	if ch == nil {
		return nil, cause(errno)
	}
	c := &Channel{ch}
	if err := syscall.SetNonblock(c.FD(), true); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// FD is readable while there is an event.
func (c *Channel) FD() int { return int(c.ch.fd) }

// Close frees the channel, after its IDs.
func (c *Channel) Close() { C.xv_rdma_destroy_event_channel(c.ch) }

// EventKind is a kind of Event.
type EventKind int

// The events of a reliable connection.
const (
	AddrResolved   EventKind = C.RDMA_CM_EVENT_ADDR_RESOLVED
	AddrError      EventKind = C.RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved  EventKind = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError     EventKind = C.RDMA_CM_EVENT_ROUTE_ERROR
	ConnectRequest EventKind = C.RDMA_CM_EVENT_CONNECT_REQUEST
	ConnectError   EventKind = C.RDMA_CM_EVENT_CONNECT_ERROR
	Unreachable    EventKind = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected       EventKind = C.RDMA_CM_EVENT_REJECTED
	Established    EventKind = C.RDMA_CM_EVENT_ESTABLISHED
	Disconnected   EventKind = C.RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoval  EventKind = C.RDMA_CM_EVENT_DEVICE_REMOVAL
)

// Params are what one side offers for a connection.
type Params struct {
	// Served and Initiated bound the reads and atomics in flight in each
	// direction. In a ConnectRequest they are already from our point of view.
	Served, Initiated uint8
	// Private is for the other side, which may find it padded with zeros.
	Private []byte
}

// Event is something that happened to an ID, which is new in a ConnectRequest.
type Event struct {
	Kind EventKind
	ID   ID
	// Status is a negated errno, or the transport's reason for a rejection.
	Status int
	Params
}

// Next returns the next event, if there is one.
func (c *Channel) Next() (Event, bool) {
	var raw *C.struct_rdma_cm_event
	if C.xv_rdma_get_cm_event(c.ch, &raw) != 0 {
		return Event{}, false
	}
	// Closing an ID waits for the acknowledgement of its events.
	defer C.xv_rdma_ack_cm_event(raw)
	param := (*C.struct_rdma_conn_param)(unsafe.Pointer(&raw.param))
	e := Event{Kind: EventKind(raw.event), ID: ID{raw.id}, Status: int(raw.status)}
	e.Served, e.Initiated = uint8(param.responder_resources), uint8(param.initiator_depth)
	if param.private_data != nil {
		e.Private = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	return e, true
}

// ID is the connection manager's socket.
type ID struct{ id *C.struct_rdma_cm_id }

// NewID returns an ID for a reliable connection or its listener.
func (c *Channel) NewID() (ID, error) { return c.newID(C.RDMA_PS_TCP) }

// NewDatagramID returns an ID of the datagram service, whose ports are its own.
// There, a rejection comes as Unreachable.
func (c *Channel) NewDatagramID() (ID, error) { return c.newID(C.RDMA_PS_UDP) }

// Datagram reports whether the ID is of the datagram service.
func (id ID) Datagram() bool { return id.id.ps == C.RDMA_PS_UDP }

func (c *Channel) newID(space C.enum_rdma_port_space) (ID, error) {
	var id *C.struct_rdma_cm_id
	result, errno := C.xv_rdma_create_id(c.ch, &id, nil, space)
	return ID{id}, check(result, errno)
}

// Context returns the device that the ID is bound to, if any.
func (id ID) Context() (Context, bool) { return Context{id.id.verbs}, id.id.verbs != nil }

// Local returns the ID's own address.
func (id ID) Local() netip.AddrPort { return fromSockaddr(unsafe.Pointer(&id.id.route.addr)) }

// Remote returns the peer's address.
func (id ID) Remote() netip.AddrPort {
	return fromSockaddr(unsafe.Add(unsafe.Pointer(&id.id.route.addr), C.sizeof_struct_sockaddr_storage))
}

// AllowBothFamilies lets an IPv6 wildcard take IPv4 too, whatever the host's default.
func (id ID) AllowBothFamilies() error {
	var only C.int
	result, errno := C.xv_rdma_set_option(id.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_AFONLY, unsafe.Pointer(&only), C.sizeof_int)
	return check(result, errno)
}

// SetAckTimeout makes the device repeat a packet after 4.096 µs × 2^exponent.
func (id ID) SetAckTimeout(exponent uint8) error {
	result, errno := C.xv_rdma_set_option(id.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&exponent), 1)
	return check(result, errno)
}

// SetTOS sets the type of service. It comes before ResolveRoute or Listen.
func (id ID) SetTOS(tos uint8) error {
	result, errno := C.xv_rdma_set_option(id.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1)
	return check(result, errno)
}

// Bind reserves a local address.
func (id ID) Bind(addr netip.AddrPort) error {
	result, errno := C.xv_rdma_bind_addr(id.id, toSockaddr(addr))
	return check(result, errno)
}

// Listen makes a bound ID raise a ConnectRequest for each dialer.
func (id ID) Listen(backlog int) error {
	result, errno := C.xv_rdma_listen(id.id, C.int(backlog))
	return check(result, errno)
}

// ResolveAddr finds the device that leads to an address. from may be invalid.
func (id ID) ResolveAddr(from netip.Addr, to netip.AddrPort, limit time.Duration) error {
	var source *C.struct_sockaddr
	if from.IsValid() {
		source = toSockaddr(netip.AddrPortFrom(from, 0))
	}
	result, errno := C.xv_rdma_resolve_addr(id.id, source, toSockaddr(to), milliseconds(limit))
	return check(result, errno)
}

// ResolveRoute follows AddrResolved.
func (id ID) ResolveRoute(limit time.Duration) error {
	result, errno := C.xv_rdma_resolve_route(id.id, milliseconds(limit))
	return check(result, errno)
}

func milliseconds(d time.Duration) C.int { return C.int(max(1, min(d, time.Hour).Milliseconds())) }

// NewQP gives the ID its queue pair.
func (id ID) NewQP(d *Domain, cq *CQ, srq *SRQ, depth, inline int) (*QP, error) {
	attr := C.struct_ibv_qp_init_attr{
		send_cq: cq.cq, recv_cq: cq.cq, srq: srq.srq, qp_type: C.IBV_QPT_RC,
		cap: C.struct_ibv_qp_cap{max_send_wr: C.uint32_t(depth), max_send_sge: 1, max_inline_data: C.uint32_t(inline)},
	}
	if result, errno := C.xv_rdma_create_qp(id.id, d.pd, &attr); result != 0 {
		return nil, check(result, errno)
	}
	return &QP{Number: uint32(id.id.qp.qp_num), MaxInline: int(attr.cap.max_inline_data), qp: id.id.qp}, nil
}

// Retries is how often a device repeats an unanswered packet: the most there is.
// For a receiver without a buffer, the same number means for ever.
const Retries = 7

func (t Params) param(pin *runtime.Pinner) *C.struct_rdma_conn_param {
	pin.Pin(&t.Private[0])
	return &C.struct_rdma_conn_param{
		private_data: unsafe.Pointer(&t.Private[0]), private_data_len: C.uint8_t(len(t.Private)),
		responder_resources: C.uint8_t(t.Served), initiator_depth: C.uint8_t(t.Initiated),
		retry_count: Retries, rnr_retry_count: Retries,
	}
}

// Connect follows RouteResolved and NewQP.
func (id ID) Connect(t Params) error {
	var pin runtime.Pinner
	defer pin.Unpin()
	result, errno := C.xv_rdma_connect(id.id, t.param(&pin))
	return check(result, errno)
}

// Accept follows ConnectRequest and NewQP.
func (id ID) Accept(t Params) error {
	var pin runtime.Pinner
	defer pin.Unpin()
	result, errno := C.xv_rdma_accept(id.id, t.param(&pin))
	return check(result, errno)
}

// Reject answers a ConnectRequest. If that fails, Close rejects it without the reason.
func (id ID) Reject(reason []byte) {
	C.xv_rdma_reject(id.id, unsafe.Pointer(&reason[0]), C.uint8_t(len(reason)))
}

// Disconnect stops the queue pair, and tells the peer if there is one.
func (id ID) Disconnect() { C.xv_rdma_disconnect(id.id) }

// Close frees the ID and its queue pair. Next returns no more events for it.
func (id ID) Close() {
	if id.id.qp != nil {
		C.xv_rdma_destroy_qp(id.id)
	}
	C.xv_rdma_destroy_id(id.id)
}

func toSockaddr(addr netip.AddrPort) *C.struct_sockaddr {
	raw := new(syscall.RawSockaddrInet6) // the longer kind
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&raw.Port))[:], addr.Port())
	if ip := addr.Addr().Unmap(); ip.Is4() {
		raw.Family = syscall.AF_INET
		(*syscall.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr = ip.As4()
	} else {
		raw.Family, raw.Addr, raw.Scope_id = syscall.AF_INET6, ip.As16(), zoneIndex(ip.Zone())
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw))
}

func zoneIndex(zone string) uint32 {
	if zone == "" {
		return 0
	}
	if device, err := net.InterfaceByName(zone); err == nil {
		return uint32(device.Index)
	}
	index, _ := strconv.ParseUint(zone, 10, 32) // the kernel refuses a zone of 0
	return uint32(index)
}

func fromSockaddr(p unsafe.Pointer) netip.AddrPort {
	raw := (*syscall.RawSockaddrInet6)(p)
	port := binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&raw.Port))[:])
	if raw.Family == syscall.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4((*syscall.RawSockaddrInet4)(p).Addr), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(raw.Addr).Unmap(), port)
}
