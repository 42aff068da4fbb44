package netio

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/host/agent"
)

// host is the interfaces and addresses at one moment. It never changes.
type host struct {
	interfaces map[int]iface
	// addresses gives an interface of each usable address.
	addresses map[netip.Addr]int
	// subnets gives an interface of each address's prefix.
	subnets map[netip.Prefix]int
	// broadcasts holds the IPv4 broadcast addresses.
	broadcasts map[netip.Addr]bool
}

type iface struct {
	index, mtu int
	name       string
	// kind is the driver's class, such as "veth" or "bridge"; "device" for hardware.
	kind string
	// member is the kind of the device that this one is a port of.
	member string
	// uplink is whether a bridge has a port that is not a container's or a guest's, and ports whether it has any.
	uplink, ports bool
	flags         uint32
	ethernet      bool
	mac           mac
}

func (i iface) up() bool { return i.flags&unix.IFF_UP != 0 }

func (i iface) carrier() bool { return i.flags&unix.IFF_LOWER_UP != 0 }

func (i iface) loopback() bool { return i.flags&unix.IFF_LOOPBACK != 0 }

// unfit says why no agent can serve the interface, or is empty.
func (i iface) unfit() string {
	switch {
	case i.loopback():
		return fmt.Sprintf("%q is the loopback interface; AF_XDP needs an Ethernet device between two hosts", i.name)
	case !i.ethernet:
		return fmt.Sprintf("%q has no Ethernet header; for AF_XDP, reach the peer through an Ethernet device", i.name)
	case agent.Stacked(i.member):
		return fmt.Sprintf("%q is a port of a %s, which AF_XDP would bypass; for AF_XDP, use a device of its own", i.name, i.member)
	}
	return ""
}

// owns is whether ip is this host's. A whole prefix can be local, as 127/8 is.
// It asks the kernel, in the calling thread's namespace.
func (h *host) owns(ip netip.Addr) bool {
	if _, ok := h.addresses[ip]; ok {
		return true
	}
	routes, err := netlink.RouteGet(ip.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// onLink returns the interface with the narrowest subnet that holds ip, or zero.
func (h *host) onLink(ip netip.Addr) (index int) {
	bits := -1
	for subnet, i := range h.subnets {
		if subnet.Bits() > bits && subnet.Contains(ip) {
			index, bits = i, subnet.Bits()
		}
	}
	return index
}

// anyDown returns an Ethernet interface that is down, if there is one. It prefers one with an address.
func (h *host) anyDown() (down iface) {
	for _, index := range h.addresses {
		if i := h.interfaces[index]; !i.up() && index > down.index {
			down = i
		}
	}
	for _, i := range h.interfaces { // going down takes IPv6 addresses away
		if down.index == 0 && i.ethernet && !i.up() {
			down = i
		}
	}
	return down
}

// zone names an interface as an IPv6 zone.
func (h *host) zone(index int) string {
	if i, ok := h.interfaces[index]; ok {
		return i.name
	}
	return strconv.Itoa(index)
}

// find looks an interface up by its name or, failing that, its number.
func (h *host) find(name string) (iface, error) {
	var names []string
	for _, index := range slices.Sorted(maps.Keys(h.interfaces)) {
		i := h.interfaces[index]
		if i.name == name {
			return i, nil
		}
		names = append(names, strconv.Quote(i.name))
	}
	if index, err := strconv.Atoi(name); err == nil && h.interfaces[index].index != 0 {
		return h.interfaces[index], nil
	}
	const listed = 8
	if len(names) > listed {
		names = append(names[:listed], "and more that `ip link` lists")
	}
	return iface{}, transport.Faultf(transport.ErrInvalid, "there is no interface %q", name).Try("this host has %s", strings.Join(names, ", "))
}

// scope is the interface that ip must be reached through, or zero for any.
func (h *host) scope(ip netip.Addr, device int) (int, error) {
	if !ip.Is6() || !ip.IsLinkLocalUnicast() {
		return device, nil
	}
	if ip.Zone() != "" {
		i, err := h.find(ip.Zone())
		return i.index, err
	}
	if device == 0 {
		return 0, transport.Faultf(transport.ErrInvalid, "the link-local address %v names no interface", ip).Try("write it as [%v%%IFACE]", ip)
	}
	return device, nil
}

// dialable picks the address that peers most likely can reach, among those that
// usable accepts. It asks the kernel, in the calling thread's namespace.
func (h *host) dialable(device int, usable func(netip.Addr, iface) bool) netip.Addr {
	var outward []netip.Addr
	// Only a default route leads to these, which are reserved for documentation. Nothing is sent.
	for _, far := range []string{"203.0.113.255", "2001:db8:ffff::ffff"} {
		if routes, err := netlink.RouteGetWithOptions(net.ParseIP(far), &netlink.RouteGetOptions{OifIndex: device}); err == nil && len(routes) > 0 {
			source, _ := netip.AddrFromSlice(routes[0].Src)
			outward = append(outward, source.Unmap())
		}
	}
	// Lower is better, and the first test weighs most.
	rank := func(ip netip.Addr) (r int) {
		i := h.interfaces[h.addresses[ip]]
		bridge := i.kind == "bridge" // such as docker0, which leads to no other host
		for _, bad := range []bool{
			ip.IsLoopback(), !i.up(), ip.IsLinkLocalUnicast(), !slices.Contains(outward, ip),
			bridge && !i.ports, !i.carrier(), bridge && !i.uplink, i.loopback(), ip.Is6(),
		} {
			if r *= 2; bad {
				r++
			}
		}
		return r
	}
	var best netip.Addr
	for ip, index := range h.addresses {
		if usable(ip, h.interfaces[index]) && (!best.IsValid() ||
			cmp.Or(cmp.Compare(rank(ip), rank(best)), cmp.Compare(index, h.addresses[best]), ip.Compare(best)) < 0) {
			best = ip
		}
	}
	if best.Is6() && best.IsLinkLocalUnicast() {
		return best.WithZone(h.zone(h.addresses[best]))
	}
	return cmp.Or(best, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
}
