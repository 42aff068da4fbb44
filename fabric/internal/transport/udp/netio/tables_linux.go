package netio

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// tables reads the kernel's tables, in the network namespace where it was opened.
type tables struct{ socket *nl.SocketHandle }

func openTables() (*tables, error) {
	s, err := nl.Subscribe(unix.NETLINK_ROUTE) // to no group
	if err != nil {
		return nil, systemFault("open a netlink socket", err)
	}
	return &tables{&nl.SocketHandle{Socket: s}}, nil
}

func (t *tables) close() { t.socket.Close() }

// rawData is a part of a request that is already encoded.
type rawData []byte

func (d rawData) Len() int          { return len(d) }
func (d rawData) Serialize() []byte { return d }

func (t *tables) ask(kind, flags int, header rawData, attrs ...*nl.RtAttr) ([][]byte, error) {
	// A dump is interrupted by a change, whose notice makes us read it again.
	for tries := 1; ; tries++ {
		req := nl.NewNetlinkRequest(kind, flags)
		req.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: t.socket}
		req.AddData(header)
		for _, a := range attrs {
			req.AddData(a)
		}
		replies, err := req.Execute(unix.NETLINK_ROUTE, 0)
		if !errors.Is(err, nl.ErrDumpInterrupted) {
			return replies, err
		}
		if tries == 3 {
			return replies, nil
		}
	}
}

// attributes are a netlink message's, by type.
type attributes map[uint16][]byte

// parseAttributes reads those that follow a header of the given size.
func parseAttributes(b []byte, header int) attributes {
	found := attributes{}
	if len(b) > header {
		list, _ := nl.ParseRouteAttr(b[header:]) // the kernel's own are well formed
		for _, a := range list {
			found[a.Attr.Type&nl.NLA_TYPE_MASK] = a.Value
		}
	}
	return found
}

func (a attributes) number(kind uint16) int {
	if len(a[kind]) < 4 {
		return 0
	}
	return int(native.Uint32(a[kind]))
}

func (a attributes) text(kind uint16) string { return unix.ByteSliceToString(a[kind]) }

func (a attributes) addr(kind uint16) netip.Addr {
	ip, _ := netip.AddrFromSlice(a[kind])
	return ip
}

func familyOf(ip netip.Addr) byte {
	if ip.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// host reads every interface and address.
func (t *tables) host() (*host, error) {
	links, err := t.ask(unix.RTM_GETLINK, unix.NLM_F_DUMP, make(rawData, unix.SizeofIfInfomsg))
	if err != nil {
		return nil, systemFault("list the interfaces", err)
	}
	addrs, err := t.ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, make(rawData, unix.SizeofIfAddrmsg))
	if err != nil {
		return nil, systemFault("list the addresses", err)
	}
	h := &host{interfaces: map[int]iface{}, addresses: map[netip.Addr]int{}}
	for _, m := range links {
		info, attrs := nl.DeserializeIfInfomsg(m), parseAttributes(m, unix.SizeofIfInfomsg)
		kinds := parseAttributes(attrs[unix.IFLA_LINKINFO], 0)
		i := iface{
			index: int(info.Index), flags: info.Flags, ethernet: info.Type == unix.ARPHRD_ETHER,
			name: attrs.text(unix.IFLA_IFNAME), mtu: attrs.number(unix.IFLA_MTU),
			kind: kinds.text(unix.IFLA_INFO_KIND), member: kinds.text(unix.IFLA_INFO_SLAVE_KIND),
		}
		copy(i.mac[:], attrs[unix.IFLA_ADDRESS])
		h.interfaces[i.index] = i
	}
	for _, m := range addrs {
		info, attrs := nl.DeserializeIfAddrmsg(m), parseAttributes(m, unix.SizeofIfAddrmsg)
		// On a point-to-point link IFA_ADDRESS is the other end's.
		ip := attrs.addr(unix.IFA_LOCAL)
		if !ip.IsValid() {
			ip = attrs.addr(unix.IFA_ADDRESS)
		}
		if ip.IsValid() && info.Flags&unix.IFA_F_DADFAILED == 0 {
			h.addresses[ip] = int(info.Index)
		}
	}
	return h, nil
}

// A fibEntry is the kernel's answer to where a datagram would go.
type fibEntry struct {
	kind            byte // unix.RTN_UNICAST, RTN_LOCAL and so on
	index, mtu      int
	source, gateway netip.Addr
	// wrapped is whether the route adds headers of its own, as MPLS does.
	wrapped bool
}

// route looks up a datagram. The address in from may be invalid, and device zero.
func (t *tables) route(from, to netip.AddrPort, device int) (fibEntry, error) {
	header := make(rawData, unix.SizeofRtMsg)
	header[0], header[1] = familyOf(to.Addr()), byte(to.Addr().BitLen())
	query := []*nl.RtAttr{
		nl.NewRtAttr(unix.RTA_DST, to.Addr().AsSlice()),
		nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(device))),
		// Policy rules and multipath routes look at these.
		nl.NewRtAttr(unix.RTA_IP_PROTO, []byte{protocolUDP}),
		nl.NewRtAttr(unix.RTA_SPORT, be.AppendUint16(nil, from.Port())),
		nl.NewRtAttr(unix.RTA_DPORT, be.AppendUint16(nil, to.Port())),
	}
	if from.Addr().IsValid() {
		header[2] = byte(from.Addr().BitLen())
		query = append(query, nl.NewRtAttr(unix.RTA_SRC, from.Addr().AsSlice()))
	}
	replies, err := t.ask(unix.RTM_GETROUTE, 0, header, query...)
	if err != nil {
		return fibEntry{}, err
	}
	if len(replies) == 0 {
		return fibEntry{}, unix.ENETUNREACH
	}
	attrs := parseAttributes(replies[0], unix.SizeofRtMsg)
	e := fibEntry{
		kind: nl.DeserializeRtMsg(replies[0]).Type, index: attrs.number(unix.RTA_OIF),
		source: attrs.addr(unix.RTA_PREFSRC), gateway: attrs.addr(unix.RTA_GATEWAY),
		wrapped: attrs[unix.RTA_ENCAP] != nil,
	}
	if from.Addr().IsValid() {
		e.source = from.Addr()
	}
	if via := attrs[unix.RTA_VIA]; len(via) > 2 { // a gateway of the other family
		e.gateway, _ = netip.AddrFromSlice(via[2:])
	}
	// An MTU that expires was learnt from ICMP. It would lapse without notice,
	// and the protocol probes the path itself.
	if cache := attrs[unix.RTA_CACHEINFO]; len(cache) < 12 || native.Uint32(cache[8:]) == 0 {
		e.mtu = parseAttributes(attrs[unix.RTA_METRICS], 0).number(unix.RTAX_MTU)
	}
	return e, nil
}

// A hop is a neighbour's address on an interface.
type hop struct {
	index int
	addr  netip.Addr
}

// A neighbour is what the kernel knows of a hop.
type neighbour struct {
	state reach
	mac   mac
}

type reach uint8

const (
	unasked   reach = iota // we have not looked yet
	absent                 // the kernel has no entry
	resolving              // the kernel is asking
	failed                 // nobody answered
	stale                  // usable, and checked again once the kernel sends to it
	reachable
)

func (t *tables) neighbour(h hop) neighbour {
	header := make(rawData, unix.SizeofNdMsg)
	header[0] = familyOf(h.addr)
	native.PutUint32(header[4:], uint32(h.index))
	replies, err := t.ask(unix.RTM_GETNEIGH, 0, header, nl.NewRtAttr(unix.NDA_DST, h.addr.AsSlice()))
	if errors.Is(err, unix.ENOENT) {
		return neighbour{state: absent}
	}
	if err != nil || len(replies) == 0 {
		return neighbour{state: failed}
	}
	n := neighbour{state: reachable}
	known := copy(n.mac[:], parseAttributes(replies[0], unix.SizeofNdMsg)[unix.NDA_LLADDR]) == len(n.mac)
	switch state := native.Uint16(replies[0][8:]); {
	case state&unix.NUD_INCOMPLETE != 0:
		n.state = resolving
	case state&unix.NUD_FAILED != 0:
		n.state = failed
	case !known:
		n.state = absent
	case state&unix.NUD_STALE != 0:
		n.state = stale
	}
	return n
}
