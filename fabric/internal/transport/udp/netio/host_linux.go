package netio

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/host/agent"
)

// host is the interfaces and addresses at one moment. It never changes.
type host struct {
	interfaces map[int]iface
	// addresses gives an interface of each usable address.
	addresses map[netip.Addr]int
}

type iface struct {
	index, mtu int
	name       string
	// kind is the driver's class, such as "veth" or "bridge"; empty for hardware.
	kind string
	// member is the kind of the device that this one is a port of.
	member   string
	flags    uint32
	ethernet bool
	mac      mac
}

func (i iface) up() bool { return i.flags&unix.IFF_UP != 0 }

func (i iface) carrier() bool { return i.flags&unix.IFF_LOWER_UP != 0 }

func (i iface) loopback() bool { return i.flags&unix.IFF_LOOPBACK != 0 }

// unfit says why AF_XDP cannot serve the interface, or is empty.
func (i iface) unfit() string {
	switch {
	case i.loopback():
		return fmt.Sprintf("%q is the loopback interface; AF_XDP needs an Ethernet device between two hosts", i.name)
	case !i.ethernet:
		return fmt.Sprintf("%q has no Ethernet header; for AF_XDP, reach the peer through an Ethernet device", i.name)
	case agent.Stacked(i.kind):
		return fmt.Sprintf("%q is a %s above the real device, and AF_XDP would bypass it; for AF_XDP, put the address on a device of its own",
			i.name, i.kind)
	case agent.Stacked(i.member):
		return fmt.Sprintf("%q is a port of a %s, which AF_XDP would bypass; for AF_XDP, use a device of its own", i.name, i.member)
	}
	return ""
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
// usable accepts. outward are the sources of the default routes.
func (h *host) dialable(usable func(netip.Addr, iface) bool, outward []netip.Addr) netip.Addr {
	// Lower is better, and the first test weighs most.
	rank := func(ip netip.Addr) (r int) {
		i := h.interfaces[h.addresses[ip]]
		for _, bad := range []bool{
			ip.IsLoopback(), !i.up(), ip.IsLinkLocalUnicast(), !slices.Contains(outward, ip), !i.carrier(), i.loopback(), ip.Is6(),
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
	return best
}
