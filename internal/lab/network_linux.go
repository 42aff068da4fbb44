package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
)

// Interface is the name of every Host's interface.
const Interface = "lab0"

// maxHosts keeps a host's number within one byte of its address.
const maxHosts = 250

// A Host is a namespace with one interface, named Interface.
type Host struct {
	*Namespace
	IPv4, IPv6 netip.Addr
	// Port is the other end of the host's link, in Network.Middle; empty in a pair.
	Port string
}

// A Network is a set of hosts that reach each other, and nothing else, by IPv4 and IPv6.
type Network struct {
	Hosts []*Host
	// Middle bridges or routes between the hosts; nil in a pair.
	Middle *Namespace

	taps []*os.File
}

// NewPair makes two hosts on one veth pair.
func NewPair(opt LinkOptions) (*Network, error) {
	return build(2, func(nw *Network) error {
		a, b := nw.Hosts[0], nw.Hosts[1]
		if err := Veth(a.Namespace, Interface, b.Namespace, Interface, opt); err != nil {
			return err
		}
		return errors.Join(a.address(0, 1), b.address(0, 2))
	})
}

// NewBridged makes hosts of one subnet around a bridge.
func NewBridged(hosts int, opt LinkOptions) (*Network, error) {
	return build(hosts, func(nw *Network) error {
		if err := nw.addMiddle(opt); err != nil {
			return err
		}
		var ports []string
		for i, h := range nw.Hosts {
			if err := h.address(0, i+1); err != nil {
				return err
			}
			ports = append(ports, h.Port)
		}
		return nw.Middle.Bridge("br0", ports...)
	})
}

// NewRouted makes hosts around a router, each in a subnet of its own.
func NewRouted(hosts int, opt LinkOptions) (*Network, error) {
	return build(hosts, func(nw *Network) error {
		if err := nw.addMiddle(opt); err != nil {
			return err
		}
		for i, h := range nw.Hosts {
			gw4, gw6 := addresses(i+1, 254)
			err := errors.Join(
				nw.Middle.AddAddr(h.Port, gw4),
				nw.Middle.AddAddr(h.Port, gw6),
				h.address(i+1, 1),
				h.AddRoute(Interface, netip.MustParsePrefix("0.0.0.0/0"), gw4.Addr()),
				h.AddRoute(Interface, netip.MustParsePrefix("::/0"), gw6.Addr()),
			)
			if err != nil {
				return err
			}
		}
		return nw.Middle.Forward()
	})
}

// Close lets go of every namespace.
func (nw *Network) Close() {
	for _, tap := range nw.taps {
		_ = tap.Close() // ends its relay
	}
	for _, h := range nw.Hosts {
		h.Close()
	}
	if nw.Middle != nil {
		nw.Middle.Close()
	}
}

func build(hosts int, wire func(*Network) error) (_ *Network, err error) {
	if hosts < 1 || hosts > maxHosts {
		return nil, fmt.Errorf("a network has 1 to %d hosts, not %d", maxHosts, hosts)
	}
	nw := &Network{}
	defer func() {
		if err != nil {
			nw.Close()
		}
	}()
	for i := range hosts {
		n, err := newNode(fmt.Sprint("host", i))
		if err != nil {
			return nil, err
		}
		nw.Hosts = append(nw.Hosts, &Host{Namespace: n})
	}
	if err := wire(nw); err != nil {
		return nil, err
	}
	for _, h := range nw.Hosts {
		if err := h.awaitCarrier(Interface); err != nil {
			return nil, err
		}
		if nw.Middle != nil {
			if err := nw.Middle.awaitCarrier(h.Port); err != nil {
				return nil, err
			}
		}
	}
	return nw, nil
}

// newNode makes a namespace whose link-local addresses are usable at once.
// Otherwise a router could not ask for an IPv6 neighbour in its first second.
func newNode(name string) (*Namespace, error) {
	n, err := NewNamespace(name)
	if err != nil {
		return nil, err
	}
	if err := n.Sysctl("net.ipv6.conf.default.accept_dad", "0"); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (nw *Network) addMiddle(opt LinkOptions) (err error) {
	if nw.Middle, err = newNode("middle"); err != nil {
		return err
	}
	for i, h := range nw.Hosts {
		h.Port = fmt.Sprint("port", i)
		if err := Veth(h.Namespace, Interface, nw.Middle, h.Port, opt); err != nil {
			return err
		}
	}
	return nil
}

// awaitCarrier waits until the kernel, which does so in the background, has
// noticed that a link is up. Frames sent before then are dropped.
func (n *Namespace) awaitCarrier(iface string) error {
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		l, err := n.Netlink.LinkByName(iface)
		if err != nil || l.Attrs().OperState == netlink.OperUp || l.Type() == "tuntap" { // a tap has no state to wait for
			return n.wrap("find "+iface, err)
		}
	}
	return n.wrap("wait for "+iface, errors.New("no carrier"))
}

func (h *Host) address(subnet, host int) error {
	v4, v6 := addresses(subnet, host)
	h.IPv4, h.IPv6 = v4.Addr(), v6.Addr()
	return errors.Join(h.AddAddr(Interface, v4), h.AddAddr(Interface, v6))
}

// addresses draws from the ranges reserved for benchmarks.
func addresses(subnet, host int) (v4, v6 netip.Prefix) {
	return netip.MustParsePrefix(fmt.Sprintf("198.18.%d.%d/24", subnet, host)),
		netip.MustParsePrefix(fmt.Sprintf("2001:2:0:%d::%d/64", subnet, host))
}
