package lab

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// LinkOptions shapes both ends of a veth pair.
type LinkOptions struct {
	MTU    int // default 1500
	Queues int // receive and transmit queues; default 1
}

// Veth joins interface aName in a to bName in b, and brings both up.
func Veth(a *Namespace, aName string, b *Namespace, bName string, opt LinkOptions) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = aName, opt.MTU
	attrs.NumRxQueues, attrs.NumTxQueues = max(opt.Queues, 1), max(opt.Queues, 1)
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = bName, netlink.NsFd(b.file.Fd())
	if err := a.Netlink.LinkAdd(veth); err != nil {
		return a.wrap("add veth "+aName, err)
	}
	return errors.Join(a.SetUp(aName, true), b.SetUp(bName, true))
}

// Bridge makes a bridge of the given interfaces and brings it up.
func (n *Namespace) Bridge(name string, ports ...string) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	snoop := false // snooping would hold back IPv6 neighbour discovery at first
	bridge := &netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: &snoop}
	if err := n.Netlink.LinkAdd(bridge); err != nil {
		return n.wrap("add bridge "+name, err)
	}
	for _, port := range ports {
		err := n.onLink("bridge", port, func(l netlink.Link) error { return n.Netlink.LinkSetMaster(l, bridge) })
		if err != nil {
			return err
		}
	}
	return n.SetUp(name, true)
}

// Forward makes the namespace a router for IPv4 and IPv6.
func (n *Namespace) Forward() error {
	return errors.Join(n.Sysctl("net.ipv4.ip_forward", "1"), n.Sysctl("net.ipv6.conf.all.forwarding", "1"))
}

// SetUp brings an interface up or down.
func (n *Namespace) SetUp(iface string, up bool) error {
	if up {
		return n.onLink("bring up", iface, n.Netlink.LinkSetUp)
	}
	return n.onLink("bring down", iface, n.Netlink.LinkSetDown)
}

// SetMTU changes an interface's MTU.
func (n *Namespace) SetMTU(iface string, mtu int) error {
	return n.onLink("set the MTU of", iface, func(l netlink.Link) error { return n.Netlink.LinkSetMTU(l, mtu) })
}

// AddAddr gives an interface an address, usable at once, and a route to its subnet as AddRoute does.
func (n *Namespace) AddAddr(iface string, addr netip.Prefix) error {
	err := n.onLink("add "+addr.String()+" to", iface, func(l netlink.Link) error {
		return n.Netlink.AddrAdd(l, &netlink.Addr{IPNet: ipNet(addr), Flags: unix.IFA_F_NODAD})
	})
	if err != nil {
		return err
	}
	return n.AddRoute(iface, addr.Masked(), netip.Addr{})
}

// AddRoute routes dst through iface, by way of a gateway if via is valid.
// TCP on the route uses cubic: where BBR is the default it halves TCP's speed
// on veth, which would flatter whatever is compared with it.
func (n *Namespace) AddRoute(iface string, dst netip.Prefix, via netip.Addr) error {
	return n.onLink("route "+dst.String()+" through", iface, func(l netlink.Link) error {
		route := &netlink.Route{LinkIndex: l.Attrs().Index, Dst: ipNet(dst), Congctl: "cubic"}
		switch {
		case via.IsValid():
			route.Gw = via.AsSlice()
		case dst.Addr().Is4():
			route.Scope = netlink.SCOPE_LINK
		default:
			route.Priority = 255 // ahead of the kernel's own subnet route
		}
		return n.Netlink.RouteReplace(route)
	})
}

func (n *Namespace) onLink(action, iface string, f func(netlink.Link) error) error {
	l, err := n.Netlink.LinkByName(iface)
	if err == nil {
		err = f(l)
	}
	return n.wrap(action+" "+iface, err)
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
