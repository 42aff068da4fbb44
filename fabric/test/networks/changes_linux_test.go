package networks

import (
	"net/netip"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const second = "lab1"

// twoWays joins a pair by a second link, and runs agents on all four interfaces.
func twoWays(t *testing.T) (a, b *lab.Host) {
	a, b = upAll(t, labtest.Pair(t, lab.LinkOptions{}))
	addSecondLink(t, a, b)
	up(t, a.Namespace, second)
	up(t, b.Namespace, second)
	return a, b
}

func addSecondLink(t *testing.T, a, b *lab.Host) {
	labtest.Must(t, lab.Veth(a.Namespace, second, b.Namespace, second, lab.LinkOptions{}))
	for i, h := range []*lab.Host{a, b} {
		ip(t, h.Namespace, "addr add 198.19.0.%d/24 dev %s", i+1, second)
		ip(t, h.Namespace, "addr add 2001:2:1::%d/64 dev %s nodad", i+1, second)
		labtest.Must(t, h.Sysctl("net.ipv4.conf.all.rp_filter", "2"))
	}
}

// secondOf is b's address on the second link, in the family of like.
func secondOf(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.MustParseAddr("198.19.0.2")
	}
	return netip.MustParseAddr("2001:2:1::2")
}

func at(addr netip.Addr) string { return netip.AddrPortFrom(addr, fabric.DefaultPort).String() }

func TestTheRouteDecides(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := twoWays(t)
		server(t, b.Namespace, "auto")
		e := open(t, a.Namespace, fabric.Config{})
		one, other := connect(t, e, at(addr(b))), connect(t, e, at(secondOf(addr(b))))
		one.expect(fast.on(lab.Interface))
		other.expect(fast.on(second))

		one.during(func() { ip(t, a.Namespace, "route add %v via %v", addr(b), secondOf(addr(b))) })
		one.expect(fast.on(second))
		one.during(func() { ip(t, a.Namespace, "route del %v", addr(b)) })
		one.expect(fast.on(lab.Interface))
	})
}

func TestPolicyRuleByPort(t *testing.T) {
	t.Parallel()
	a, b := twoWays(t)
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	ip(t, a.Namespace, "route add default via %v table 7", secondOf(b.IPv4))
	c.expect(fast.on(lab.Interface))
	c.during(func() { ip(t, a.Namespace, "rule add ipproto udp dport %d table 7", fabric.DefaultPort) })
	c.expect(fast.on(second))
}

func TestLinkFailsOver(t *testing.T) {
	t.Parallel()
	a, b := twoWays(t)
	ip(t, a.Namespace, "route add default via %v", secondOf(b.IPv4))
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expect(fast.on(lab.Interface))
	c.during(func() { ip(t, a.Namespace, "link set %s down", lab.Interface) })
	c.expect(fast.on(second))
	c.during(func() { ip(t, a.Namespace, "link set %s up", lab.Interface) })
	c.expect(fast.on(lab.Interface))
}

func TestCarrierFlaps(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		nw := labtest.Bridged(t, 2, lab.LinkOptions{})
		a, b := upAll(t, nw)
		server(t, b.Namespace, "auto")
		c := dial(t, a.Namespace, "auto", addr(b))
		c.expect(fast)
		c.during(func() {
			ip(t, nw.Middle, "link set %s down", a.Port)
			ip(t, nw.Middle, "link set %s up", a.Port)
		})
		c.expect(fast)
	})
}

func TestSecondaryAddressAnswers(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
		server(t, b.Namespace, "auto")
		e, added := open(t, a.Namespace, fabric.Config{}), addr(b).Next()
		labtest.Must(t, b.AddAddr(lab.Interface, netip.PrefixFrom(added, added.BitLen())))
		// Only answers from the address that was dialled get through a firewall.
		nft(t, a.Namespace, statefulHost)
		for _, to := range []netip.Addr{added, addr(b)} {
			c := connect(t, e, at(to))
			if c.expect(fast); c.Addr() != at(to) {
				t.Errorf("dialled %v, and %v answers", to, c.Addr())
			}
		}
	})
}

func TestAddressIsReplaced(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
		server(t, b.Namespace, "auto")
		c := dial(t, a.Namespace, "auto", addr(b))
		c.expect(fast)
		old, bits := addr(a), 64
		if old.Is4() {
			bits = 24
		}
		replacement := addr(b).Next()
		c.during(func() {
			ip(t, a.Namespace, "addr del %v/%d dev %s", old, bits, lab.Interface)
			labtest.Must(t, a.AddAddr(lab.Interface, netip.PrefixFrom(replacement, bits)))
		})
		c.expect(fast)
	})
}

func TestGatewayIsReplaced(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a, b := upAll(t, nw)
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expect(fast)
	// It announces itself, as a router does that takes over.
	labtest.Must(t, nw.Middle.Sysctl("net.ipv4.conf.all.arp_notify", "1"))
	labtest.Must(t, a.Sysctl("net.ipv4.neigh.lab0.locktime", "0"))
	c.during(func() { ip(t, nw.Middle, "link set %s address 02:00:00:00:07:07", a.Port) })
	c.expect(fast)
	c.during(func() { ip(t, a.Namespace, "neigh flush all") })
	c.expect(fast)
}

func TestAgentComesAndGoes(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	up(t, b.Namespace, lab.Interface)
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	for range 2 {
		c.expect(kernel.because("xfab up"))
		var down func()
		c.during(func() {
			started := up(t, a.Namespace, lab.Interface)
			down = func() { started.Close() }
		})
		c.expect(fast)
		c.during(down)
	}
}
