package networks

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestPeerBehindARouter(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := upAll(t, labtest.Routed(t, 2, lab.LinkOptions{}))
		server(t, b.Namespace, "auto")
		dial(t, a.Namespace, "auto", addr(b)).expect(both.on(lab.Interface).sized(1500))
	})
}

func TestXDPAttachesByItself(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		nw := labtest.Routed(t, 2, lab.LinkOptions{})
		server(t, nw.Hosts[1].Namespace, "xdp")
		dial(t, nw.Hosts[0].Namespace, "xdp", addr(nw.Hosts[1])).expect(want{send: "xdp", receive: "xdp", bulk: "xdp", mtu: 1500})
	})
}

// The kernel verifies the checksums of the frames that it gets from AF_XDP.
func TestKernelPeer(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		nw := labtest.Routed(t, 2, lab.LinkOptions{})
		a, b := nw.Hosts[0], nw.Hosts[1]
		up(t, a.Namespace, lab.Interface)
		server(t, b.Namespace, "udp")
		dialer := dial(t, a.Namespace, "auto", addr(b))
		dialer.expect(want{send: "xdp"})
		labtest.Must(t, dialer.endpoint.Close())

		server(t, a.Namespace, "auto")
		dial(t, b.Namespace, "udp", addr(a)).expect(kernel.bulkBy("udp"))
		counters, err := b.UDPCounters()
		if labtest.Must(t, err); counters.InErrors > 0 {
			t.Errorf("the kernel rejected datagrams: %+v", counters)
		}
	})
}

func TestPeerOnTheSameHost(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, _ := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
		go serve(open(t, a.Namespace, fabric.Config{Listen: ":7640", Options: map[string]string{"shm": "off"}}))
		dial(t, a.Namespace, "auto", addr(a)).expect(kernel.because("this host"))
	})
}

func TestNameWithSeveralAddresses(t *testing.T) {
	nw := labtest.Bridged(t, 4, lab.LinkOptions{})
	a, b := upAll(t, nw)
	refusing, silent := nw.Hosts[2], nw.Hosts[3]
	labtest.Cut(t, nw, silent)
	server(t, b.Namespace, "auto")
	e := open(t, a.Namespace, fabric.Config{})
	unrouted := netip.MustParseAddr("192.0.2.1")
	for _, addrs := range [][]netip.Addr{
		{refusing.IPv4, b.IPv4}, {silent.IPv4, b.IPv4}, {unrouted, b.IPv4}, {silent.IPv6, refusing.IPv4, b.IPv6}, {b.IPv4, silent.IPv6},
	} {
		resolveTo(t, addrs)
		connect(t, e, "peer.test.").expect(fast)
	}
}

// resolveTo makes every name resolve to addrs, with no socket. The test must not be parallel.
func resolveTo(t *testing.T, addrs []netip.Addr) {
	r := net.DefaultResolver
	dial, preferGo := r.Dial, r.PreferGo
	t.Cleanup(func() { r.Dial, r.PreferGo = dial, preferGo })
	r.PreferGo, r.Dial = true, func(context.Context, string, string) (net.Conn, error) {
		asker, answerer := net.Pipe()
		go func() {
			defer answerer.Close()
			_ = answer(answerer, addrs) // the lookup fails in turn
		}()
		return asker, nil
	}
}

func answer(conn net.Conn, addrs []netip.Addr) error {
	var size uint16
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return err
	}
	query := make([]byte, size)
	if _, err := io.ReadFull(conn, query); err != nil {
		return err
	}
	var m dnsmessage.Message
	if err := m.Unpack(query); err != nil {
		return err
	}
	m.Response, m.Authoritative = true, true
	q := m.Questions[0]
	for _, addr := range addrs {
		header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}
		if addr.Is4() && q.Type == dnsmessage.TypeA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		} else if addr.Is6() && q.Type == dnsmessage.TypeAAAA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	reply, err := m.Pack()
	if err == nil {
		_, err = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
	return err
}
