package netio

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var localhost = netip.MustParseAddr("127.0.0.1")

func TestReplyComesFromTheAddressDialled(t *testing.T) {
	n := labtest.Namespace(t, "host")
	labtest.Must(t, n.AddAddr("lo", netip.MustParsePrefix("fd00::5/128")))
	for _, c := range []struct{ listen, dial string }{
		{"", "127.0.0.5"}, {"", "fd00::5"}, {"0.0.0.0:0", "127.0.0.5"}, {"[::]:0", "127.0.0.5"}, {"127.0.0.5:0", "127.0.0.5"}, {"[fd00::5]:0", "fd00::5"},
	} {
		listen, _ := netip.ParseAddrPort(c.listen)
		ip := netip.MustParseAddr(c.dial)
		server, client := open(t, n, Config{Listen: listen, Accepts: true}), open(t, n, Config{})
		r := routeTo(t, client, ip, server)
		if path := r.Path(); !path.SameHost || !byKernel(path) || path.Why == "" || path.Err != nil {
			t.Errorf("%v: path %+v", c, path)
		}
		got := carry(t, client, r, server, 64)
		if got.Local != ip || got.Remote.Port() != client.Addr().Port() || got.XDP {
			t.Errorf("%v: arrived as %+v", c, got)
		}
		server.Reply(got.Remote, got.Local, []byte("reply"))
		back, err := server.Route(1, got.Remote, &got)
		labtest.Must(t, err)
		for _, a := range []Arrival{datagrams(t, client, 1)[0], carry(t, server, back, client, 64)} {
			if want := netip.AddrPortFrom(ip, server.Addr().Port()); a.Remote != want {
				t.Errorf("%v: the answer came from %v", c, a.Remote)
			}
		}
	}
}

func TestAnyMixOfDatagramsKeepsItsBoundsAndOrder(t *testing.T) {
	from := loopback(t, "127.0.0.1")
	to := []Port{loopback(t, "127.0.0.1"), loopback(t, "127.0.0.1")}
	routes := []Route{routeTo(t, from, localhost, to[0]), routeTo(t, from, localhost, to[1])}
	rapid.Check(t, func(rt *rapid.T) {
		var want [2][][]byte
		// The least receive buffer holds this much.
		for run := range rapid.IntRange(1, 4).Draw(rt, "runs") {
			i, via := rapid.IntRange(0, 1).Draw(rt, "route"), Via(rapid.IntRange(0, 2).Draw(rt, "via"))
			size := rapid.SampledFrom([]int{1, 20, 700, 1472}).Draw(rt, "size")
			for k := range rapid.IntRange(1, 20).Draw(rt, "count") {
				want[i] = append(want[i], packet(size, run+k))
				queue(t, routes[i], via, packet(size, run+k))
			}
		}
		from.Flush()
		for i := range to {
			for k, a := range datagrams(t, to[i], len(want[i])) {
				if k >= len(want[i]) || !bytes.Equal(a.Data, want[i][k]) {
					rt.Fatalf("datagram %d of route %d differs", k, i)
				}
			}
		}
	})
}

func TestBatchTravelsWhole(t *testing.T) {
	from, to := loopback(t, "127.0.0.1"), loopback(t, "127.0.0.1")
	r := routeTo(t, from, localhost, to)
	for i := range 40 {
		queue(t, r, Batch, packet(1400, i))
	}
	queue(t, r, Batch, packet(100, 0))
	from.Flush()
	await(t, to, "the batch", func(list []Arrival) bool {
		if len(list) > 0 && (len(list[0].Data) != 40*1400+100 || list[0].Segment != 1400) {
			t.Errorf("%d bytes arrived in segments of %d", len(list[0].Data), list[0].Segment)
		}
		return len(list) > 0
	})
}

func TestRefusedBatchGoesAsSingleDatagrams(t *testing.T) {
	from, to := loopback(t, "127.0.0.1"), loopback(t, "127.0.0.1")
	// The kernel refuses to segment for a socket without checksums.
	labtest.Must(t, unix.SetsockoptInt(from.(*port).socket.fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	r := routeTo(t, from, localhost, to)
	for range 2 {
		for i := range 10 {
			queue(t, r, Batch, packet(1000, i))
		}
		from.Flush()
		for i, a := range datagrams(t, to, 10) {
			if !bytes.Equal(a.Data, packet(1000, i)) {
				t.Fatalf("datagram %d differs", i)
			}
		}
		if !r.(*route).target.noGSO || len(drops(from)) > 0 {
			t.Fatalf("the refusal was not remembered, or cost packets: %v", drops(from))
		}
	}
}

func TestClosedPortIsReportedAndHarmsNoOtherPeer(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	from, to, gone := open(t, a.Namespace, Config{Mode: UDP}), open(t, b.Namespace, Config{Mode: UDP}), open(t, b.Namespace, Config{Mode: UDP})
	labtest.Must(t, gone.Close())
	for _, ip := range []netip.Addr{b.IPv4, b.IPv6} {
		dead, live := routeTo(t, from, ip, gone), routeTo(t, from, ip, to)
		carry(t, from, live, to, 64)
		for range 3 {
			queue(t, dead, Single, packet(64, 1))
			queue(t, live, Single, packet(64, 2))
		}
		from.Flush()
		datagrams(t, to, 3)
		for _, got := range datagrams(t, from, 3) {
			if !errors.Is(got.ICMP, unix.ECONNREFUSED) || got.Remote != netip.AddrPortFrom(ip, gone.Addr().Port()) || got.Reporter != ip || !bytes.Equal(got.Data, packet(64, 1)) {
				t.Errorf("got %+v", got)
			}
		}
	}
}

func TestNothingIsFragmented(t *testing.T) {
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	labtest.Must(t, nw.Middle.SetMTU(b.Port, 1300))
	from, to := open(t, a.Namespace, Config{Mode: UDP}), open(t, b.Namespace, Config{Mode: UDP})
	for _, ip := range []netip.Addr{b.IPv4, b.IPv6} {
		r := newFlow(t, from, ip, to).routes[0]
		from.Receive() // the copy, which names the interface
		// The second one shows that what the kernel learnt does not stop a probe.
		for range 2 {
			queue(t, r, Single, packet(1500-overhead(ip), 0))
			from.Flush()
			if got := datagrams(t, from, 1)[0]; !errors.Is(got.ICMP, unix.EMSGSIZE) {
				t.Fatalf("got %v, want an ICMP error for its size", got.ICMP)
			}
		}
		queue(t, r, Single, packet(r.Path().MaxKernel+1, 0))
		carry(t, from, r, to, 1300-overhead(ip))
	}
	if got := drops(from); len(got) != 1 || got["send_too_long"] != 2 {
		t.Errorf("drops %v", got)
	}
}

func TestCapacityIsTrueAndOverflowIsCounted(t *testing.T) {
	from, to := loopback(t, "127.0.0.1"), loopback(t, "127.0.0.1")
	r := routeTo(t, from, localhost, to)
	fill := func(bytes int) {
		for range bytes / 1472 {
			queue(t, r, Single, packet(1472, 0))
		}
		from.Flush()
	}
	if fill(to.Capacity()); len(drops(to)) > 0 {
		t.Fatalf("within the capacity of %d: %v", to.Capacity(), drops(to))
	}
	if fill(2 * to.Capacity()); drops(to)["socket_full"] == 0 {
		t.Fatalf("past the capacity: %v", drops(to))
	}
}

func wantFault(t *testing.T, err, kind error, words string) {
	t.Helper()
	var fault *transport.Fault
	if !errors.As(err, &fault) || !errors.Is(err, kind) || !strings.Contains(err.Error(), words) || !strings.Contains(err.Error(), "; ") {
		t.Errorf("got %v; want a fault of kind %q with %q and a remedy", err, kind, words)
	}
}

func TestErrorsNameCauseAndRemedy(t *testing.T) {
	n := labtest.Pair(t, lab.LinkOptions{}).Hosts[0].Namespace
	at := netip.MustParseAddrPort
	p := open(t, n, Config{Listen: at("127.0.0.1:7640")})
	for _, c := range []struct {
		cfg   Config
		kind  error
		words string
	}{
		{Config{Listen: at("[::]:7640")}, unix.EADDRINUSE, "port 7640 is already in use"},
		{Config{Listen: at("192.0.2.1:1")}, transport.ErrInvalid, "192.0.2.1 is not an address of this host"},
		{Config{Listen: at("224.0.0.1:1")}, transport.ErrInvalid, "not an address of this host"},
		{Config{Listen: at("[fe80::1]:1")}, transport.ErrInvalid, "names no interface"},
		{Config{Device: "eth\x1b9"}, transport.ErrInvalid, `no interface "eth\x1b9"; this host has "lo", "lab0"`},
		{Config{Options: map[string]string{"queue": "1"}}, transport.ErrInvalid, `no option "queue"`},
		{Config{Options: map[string]string{"queues": "0"}}, transport.ErrInvalid, `"queues" is "0"`},
		{Config{Mode: XDP, Device: "lo"}, transport.ErrUnsupported, "loopback"},
	} {
		_, err := tryOpen(t, n, c.cfg)
		wantFault(t, err, c.kind, c.words)
	}
	anywhere := open(t, n, Config{})
	for _, c := range []struct {
		from      Port
		to, words string
		kind      error
	}{
		{anywhere, "192.0.2.1:1", "no route to 192.0.2.1", transport.ErrUnreachable},
		{anywhere, "[2001:db8::1]:1", "no route to 2001:db8::1", transport.ErrUnreachable},
		{anywhere, "0.0.0.0:1", "not an address that can be dialled", transport.ErrInvalid},
		{anywhere, "127.255.255.255:1", "not the address of one host", transport.ErrInvalid},
		{anywhere, "[fe80::1%none]:1", `no interface "none"`, transport.ErrInvalid},
		{p, "[::1]:1", "other IP version", transport.ErrUnreachable},
	} {
		r, err := c.from.Route(1, at(c.to), nil)
		if err == nil {
			keepalive(c.from, r)
			err = r.Path().Err
		}
		wantFault(t, err, c.kind, c.words)
	}
}

func TestAddrIsDialable(t *testing.T) {
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	check := func(cfg Config, want netip.Addr) {
		t.Helper()
		if got := open(t, h.Namespace, cfg).Addr(); got.Addr() != want || got.Port() == 0 {
			t.Errorf("%+v: got %v, want %v", cfg, got, want)
		}
	}
	check(Config{}, h.IPv4)
	// Docker's bridge may well come first. It has a carrier before its first container, and with one.
	for _, commands := range []string{"", "; link add in0 master docker0 up type veth peer in1; link set in1 up"} {
		host := labtest.Namespace(t, "docker")
		for command := range strings.SplitSeq("link add docker0 type bridge; addr add 172.17.0.1/16 dev docker0; link set docker0 up;"+
			"link add eth0 up type veth peer far0; link set far0 up; addr add 192.168.7.1/24 dev eth0"+commands, ";") {
			labtest.Run(t, host, "ip", strings.Fields(command)...)
		}
		if got := open(t, host, Config{}).Addr().Addr().String(); got != "192.168.7.1" {
			t.Errorf("beside docker0%s: got %v", commands, got)
		}
	}
	labtest.Must(t, lab.Veth(h.Namespace, "out0", labtest.Namespace(t, "outside"), "out1", lab.LinkOptions{}))
	outer := netip.MustParsePrefix("192.168.9.1/24")
	labtest.Must(t, h.AddAddr("out0", outer))
	labtest.Must(t, h.AddRoute("out0", netip.MustParsePrefix("0.0.0.0/0"), outer.Addr().Next()))
	check(Config{}, outer.Addr())
	check(Config{Device: lab.Interface}, h.IPv4)
	check(Config{Device: "lo"}, localhost)
}
