package networks

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// stateful admits answers, neighbour discovery, and new flows to the default port.
const stateful = `ct state established,related accept; icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; udp dport 7640 accept;`

var (
	statefulHost   = chain("filter hook input", "policy drop; "+stateful)
	statefulRouter = chain("filter hook forward", "policy drop; "+stateful)
)

func chain(hook, rules string) string {
	return fmt.Sprintf("table inet test { chain c { type %s priority 0; %s }; }", hook, rules)
}

// nft makes rules the whole of n's firewall.
func nft(t testing.TB, n *lab.Namespace, rules string) {
	t.Helper()
	labtest.Run(t, n, "nft", "flush ruleset; "+rules)
}

// forget makes n's firewall forget every flow, as after a restart or a timeout.
func forget(t testing.TB, n *lab.Namespace) {
	t.Helper()
	labtest.Must(t, n.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
}

func TestStatefulFirewall(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		nw := labtest.Routed(t, 2, lab.LinkOptions{})
		a, b := upAll(t, nw)
		nft(t, a.Namespace, statefulHost)
		nft(t, nw.Middle, statefulRouter)
		nft(t, b.Namespace, statefulHost)
		server(t, b.Namespace, "auto")
		c := dial(t, a.Namespace, "auto", addr(b))
		for _, n := range []*lab.Namespace{a.Namespace, nw.Middle, b.Namespace} {
			c.expect(both.bulkBy("udp"))
			c.during(func() { forget(t, n) })
		}
		c.expect(fast.because("cannot connect by TCP"))
	})
}

func TestNATBetween(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		nw := labtest.Routed(t, 2, lab.LinkOptions{})
		a, b := upAll(t, nw)
		listener := serverWithoutTCP(t, b.Namespace)
		// The NAT needs a choice of ports: what the listener sends to one that it has
		// forgotten makes a flow of its own, which keeps that port from the dialer.
		const ports = 100
		translate := func(first int) {
			nft(t, nw.Middle, chain("nat hook postrouting", fmt.Sprintf("udp dport 7640 masquerade to :%d-%d;", first, first+ports-1)))
			forget(t, nw.Middle)
		}
		translate(20100)
		c := dial(t, a.Namespace, "auto", addr(b))
		c.expect(both.bulkBy("udp"))
		if from := netip.MustParseAddrPort(listener.Peers()[0].Addr()); from.Port() < 20100 || from.Port() >= 20100+ports || from.Addr() == addr(a) {
			t.Errorf("the listener has its peer at %v, which is not the NAT", from)
		}
		c.during(func() { translate(20200) })
		c.expect(both.bulkBy("udp"))
		c.during(func() { forget(t, nw.Middle) })
		c.expect(both.bulkBy("udp"))

		// While the dialer is silent, the NAT refuses what the listener sends.
		translate(20300)
		ctx := bounded(t)
		labtest.Must(t, listener.Peers()[0].Send(ctx, tagEcho, nil))
		_, err := c.endpoint.Recv(ctx, fabric.Match{From: c.Peer, Tag: tagEcho}, nil)
		labtest.Must(t, err)
		c.expect(both.bulkBy("udp"))
	})
}

// AF_XDP would skip a host's own NAT, so that host keeps to the kernel.
func TestNATOnAHost(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ dialer, listener, port string }{
		"dialer's source port": {dialer: chain("nat hook postrouting", "udp dport 7640 masquerade to :20001;"), port: "7640"},
		"dialer's destination": {dialer: chain("nat hook output", "udp dport 9999 dnat ip to 198.18.2.1:7640;"), port: "9999"},
		"listener's port":      {listener: chain("nat hook prerouting", "udp dport 9999 redirect to :7640;"), port: "9999"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := upAll(t, labtest.Routed(t, 2, lab.LinkOptions{}))
			nft(t, a.Namespace, c.dialer)
			nft(t, b.Namespace, c.listener)
			listener := server(t, b.Namespace, "auto")
			client := connect(t, open(t, a.Namespace, fabric.Config{}), b.IPv4.String()+":"+c.port)
			if c.dialer != "" {
				client.expect(kernel.because("NAT translates"))
				return
			}
			client.expect(fast)
			if path := listener.Peers()[0].Path(); !kernel.because("NAT translates").met(path) {
				t.Errorf("the listener's path is %q", path)
			}
		})
	}
}
