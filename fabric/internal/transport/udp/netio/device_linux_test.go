package netio

import (
	"bytes"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/xsk"
)

// xdpPort opens a port whose AF_XDP sockets are ready.
func xdpPort(t testing.TB, h *lab.Host) Port {
	t.Helper()
	return open(t, h.Namespace, Config{Mode: XDP, Device: lab.Interface})
}

func xdpRoute(t testing.TB, from Port, ip netip.Addr, to Port) Route {
	t.Helper()
	r := routeTo(t, from, ip, to)
	awaitPath(t, from, r, "AF_XDP", byXDP)
	return r
}

func startAgent(t testing.TB, h *lab.Host, mode string) (a *agent.Agent) {
	t.Helper()
	labtest.Must(t, h.Do(func() (err error) {
		a, err = agent.Start(agent.Config{Interface: lab.Interface, Mode: mode})
		return err
	}))
	t.Cleanup(func() { a.Close() })
	return a
}

func interfaceOf(t testing.TB, h *lab.Host) netlink.Link {
	t.Helper()
	l, err := h.Netlink.LinkByName(lab.Interface)
	labtest.Must(t, err)
	return l
}

func TestEitherLinkTalksToEither(t *testing.T) {
	for _, mtu := range []int{1280, 9000} {
		nw := labtest.Routed(t, 2, lab.LinkOptions{MTU: mtu})
		a, b := nw.Hosts[0], nw.Hosts[1]
		if mtu > 3000 && !agent.KernelAtLeast(6, 6) {
			t.Skip("jumbo frames by AF_XDP take Linux 6.6")
		}
		from, fast, plain := xdpPort(t, a), xdpPort(t, b), open(t, b.Namespace, Config{Mode: UDP})
		for ip, source := range map[netip.Addr]netip.Addr{b.IPv4: a.IPv4, b.IPv6: a.IPv6} {
			for _, to := range []Port{fast, plain} {
				r := xdpRoute(t, from, ip, to)
				if path := r.Path(); path.MaxFrame != mtu-overhead(ip) || path.Device != lab.Interface || path.Why != "" {
					t.Errorf("path %+v", path)
				}
				for _, size := range []int{20, 21, 777, r.Path().MaxFrame} {
					got := carry(t, from, r, to, size)
					if got.XDP != (to == fast) || got.Local != ip || got.Remote != netip.AddrPortFrom(source, from.Addr().Port()) {
						t.Errorf("%d bytes to %v came from %v to %v, XDP %v", size, ip, got.Remote, got.Local, got.XDP)
					}
				}
			}
			if !carry(t, plain, routeTo(t, plain, source, from), from, 100).XDP {
				t.Error("a kernel's datagram missed AF_XDP")
			}
		}
	}
}

func TestLinkLocalPeers(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	labtest.Must(t, b.AddAddr(lab.Interface, netip.MustParsePrefix("fe80::2/64")))
	from := open(t, a.Namespace, Config{Mode: XDP})
	for _, mode := range []Mode{UDP, XDP} {
		to := open(t, b.Namespace, Config{Mode: mode, Listen: netip.MustParseAddrPort("[fe80::2%lab0]:0")})
		got := carry(t, from, xdpRoute(t, from, to.Addr().Addr(), to), to, 64)
		back, err := to.Route(got.Remote, got.Local)
		labtest.Must(t, err)
		if answer := carry(t, to, back, from, 64); answer.Remote != to.Addr() || got.XDP != (mode == XDP) {
			t.Errorf("the answer came from %v, and XDP is %v", answer.Remote, got.XDP)
		}
	}
}

func TestEveryQueueIsPolled(t *testing.T) {
	const queues = 4
	nw := labtest.Pair(t, lab.LinkOptions{Queues: queues})
	// In native mode a veth delivers to the queue that was sent on.
	startAgent(t, nw.Hosts[1], agent.Native)
	from, to := xdpPort(t, nw.Hosts[0]), xdpPort(t, nw.Hosts[1])
	r := xdpRoute(t, from, nw.Hosts[1].IPv4, to)
	d, used := r.(*route).device, map[int]bool{}
	for _, d.sender = range d.lease.Sockets {
		queue(t, r, Frame, packet(64, 0))
		from.Flush()
		sockets, deadline := to.(*port).devices[0].lease.Sockets, mono.Now().Add(patience)
		for !slices.ContainsFunc(sockets, (*xsk.Socket).Pending) && mono.Now() < deadline {
			to.Sleep(deadline)
		}
		used[slices.IndexFunc(sockets, (*xsk.Socket).Pending)] = true
		if !datagrams(t, to, 1)[0].XDP {
			t.Errorf("a frame from queue %d missed AF_XDP", d.sender.Queue())
		}
	}
	if len(d.lease.Sockets) != queues || len(used) != queues || used[-1] {
		t.Errorf("%d queues were taken, and frames came on %v", len(d.lease.Sockets), used)
	}
}

func TestFramesForOthersAreCounted(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	p := xdpPort(t, b).(*port)
	frame := func(to netip.Addr, toMAC mac) []byte {
		f := frameOf(netip.AddrPortFrom(a.IPv4, 1), netip.AddrPortFrom(to, p.Addr().Port()), packet(20, 0))
		copy(f, toMAC[:])
		return f
	}
	own := mac(interfaceOf(t, b).Attrs().HardwareAddr)
	got := p.receiveFrames(p.arrivals, p.devices[0], [][]byte{
		frame(b.IPv4, own), frame(b.IPv4, mac{2}), frame(b.IPv4.Next(), own), frame(localhost, own), frame(b.IPv4, own)[:50],
	})
	if counts := drops(p); len(got) != 1 || counts["frame_not_ours"] != 3 || counts["frame_malformed"] != 1 {
		t.Errorf("%d arrivals, drops %v", len(got), counts)
	}
}

func TestAgentsComeAndGo(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	var log bytes.Buffer
	p := open(t, a.Namespace, Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	peer := open(t, b.Namespace, Config{Mode: UDP})
	r, second, back := routeTo(t, p, b.IPv4, peer), routeTo(t, p, b.IPv6, peer), routeTo(t, peer, a.IPv4, p)
	check := func(xdp bool) {
		t.Helper()
		for _, r := range []Route{r, second} {
			awaitPath(t, p, r, "a change of link", func(path *Path) bool { return path.XDP == xdp && !path.Pending })
			carry(t, p, r, peer, 64)
		}
		if carry(t, peer, back, p, 64).XDP != xdp {
			t.Errorf("the arrival's XDP is not %v", xdp)
		}
	}
	check(false)
	if !strings.Contains(r.Path().Why, "xfab up") || strings.Count(log.String(), "\n") != 1 {
		t.Errorf("why: %s\nlog: %s", r.Path().Why, &log)
	}
	for range 3 {
		ag := startAgent(t, a, agent.Auto)
		check(true)
		ag.Close()
		check(false)
	}
}

func TestAFreedQueueIsTaken(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	first, peer := xdpPort(t, a), open(t, b.Namespace, Config{Mode: UDP})
	second := open(t, a.Namespace, Config{Mode: XDP})
	r := routeTo(t, second, b.IPv4, peer)
	awaitPath(t, second, r, "a refusal", byKernel)
	if !strings.Contains(r.Path().Why, "queue") {
		t.Errorf("why: %s", r.Path().Why)
	}
	carry(t, second, r, peer, 64)
	labtest.Must(t, first.Close())
	awaitPath(t, second, r, "the queue", byXDP)
	carry(t, second, r, peer, 64)
}

func TestNextHopIsCheckedWithoutKernelTraffic(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	for _, family := range []string{"ipv4", "ipv6"} {
		for key, value := range map[string]string{"base_reachable_time_ms": "50", "delay_first_probe_time": "0", "retrans_time_ms": "50"} {
			labtest.Must(t, a.Sysctl("net."+family+".neigh.lab0."+key, value))
		}
	}
	from, to := xdpPort(t, a), open(t, b.Namespace, Config{Mode: UDP})
	for i, ip := range []netip.Addr{b.IPv4, b.IPv6} {
		r := xdpRoute(t, from, ip, to)
		// Nothing announces the new address.
		moved := mac{2, 0, 0, 0, 7, byte(i)}
		labtest.Must(t, b.Netlink.LinkSetHardwareAddr(interfaceOf(t, b), moved[:]))
		// Once the kernel gives the old one up, it waits for the next datagram.
		for deadline := mono.Now().Add(patience); !r.Path().XDP || r.(*route).way.next.mac != moved; from.Sleep(mono.Now().Add(10 * time.Millisecond)) {
			if from.Receive(false); mono.Now() > deadline {
				t.Fatalf("the new address was not learnt: %+v", r.Path())
			}
			queue(t, r, Frame, packet(64, 64))
			from.Flush()
		}
		carry(t, from, r, to, 64)
	}
}

func TestPathFollowsTheTables(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	from, to := xdpPort(t, a), open(t, b.Namespace, Config{Mode: UDP})
	r, l := xdpRoute(t, from, b.IPv4, to), interfaceOf(t, a)
	follow := func(what string, err error, ok func(*Path) bool) {
		t.Helper()
		labtest.Must(t, err)
		awaitPath(t, from, r, what, ok)
	}
	sized := func(mtu int) func(*Path) bool {
		return func(p *Path) bool { return p.XDP && p.MaxFrame == mtu-28 && p.MaxKernel == mtu-28 }
	}
	failing := func(words string) func(*Path) bool {
		return func(p *Path) bool { return byKernel(p) && p.Err != nil && strings.Contains(p.Err.Error(), words) }
	}
	follow("the interface's MTU", a.SetMTU(lab.Interface, 1400), sized(1400))
	narrow := &netlink.Route{LinkIndex: l.Attrs().Index, Dst: &net.IPNet{IP: b.IPv4.AsSlice(), Mask: net.CIDRMask(32, 32)}, MTU: 1300}
	follow("the route's MTU", a.Netlink.RouteAdd(narrow), sized(1300))
	follow("the route's end", a.Netlink.RouteDel(narrow), sized(1400))
	follow("a lost carrier", b.SetUp(lab.Interface, false), failing("no carrier"))
	follow("the carrier", b.SetUp(lab.Interface, true), sized(1400))
	follow("a larger MTU", a.SetMTU(lab.Interface, 1500), sized(1500))
	carry(t, from, r, to, 1472)
	follow("the interface's end", a.Netlink.LinkDel(l), func(p *Path) bool { return p.Err != nil })
	await(t, from, "the sockets to go", func([]Arrival) bool { return len(from.(*port).devices) == 0 })
	queue(t, r, Frame, packet(64, 0))
	if from.Flush(); drops(from)["send_no_route"] == 0 {
		t.Errorf("drops %v", drops(from))
	}
}

func TestAThousandRoutesFollowOneChange(t *testing.T) {
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a := nw.Hosts[0]
	p := xdpPort(t, a)
	var routes []Route
	for ip := netip.MustParseAddr("198.19.0.1"); len(routes) < 1000; ip = ip.Next() {
		routes = append(routes, routeTo(t, p, ip, p))
	}
	for _, mtu := range []int{1500, 1300} {
		labtest.Must(t, a.SetMTU(lab.Interface, mtu))
		for _, r := range routes {
			awaitPath(t, p, r, "every route", func(path *Path) bool { return path.XDP && path.MaxFrame == mtu-28 })
		}
	}
	// They share a gateway, which needs one nudge and not one each.
	if counters, err := a.UDPCounters(); err != nil || counters.Out > 100 {
		t.Errorf("the kernel sent %d datagrams (%v)", counters.Out, err)
	}
}

// echo bounces one packet between two ports that this goroutine drives.
type echo struct {
	ports  [2]Port
	routes [2]Route
}

func newEcho(t testing.TB, mode Mode, v6 bool) *echo {
	nw, e := labtest.Pair(t, lab.LinkOptions{}), &echo{}
	for i, h := range nw.Hosts {
		e.ports[i] = open(t, h.Namespace, Config{Mode: mode})
	}
	for i, p := range e.ports {
		ip := nw.Hosts[1-i].IPv4
		if v6 {
			ip = nw.Hosts[1-i].IPv6
		}
		e.routes[i] = routeTo(t, p, ip, e.ports[1-i])
		awaitPath(t, p, e.routes[i], "the path", func(path *Path) bool { return !path.Pending && path.XDP == (mode == XDP) })
	}
	return e
}

func (e *echo) roundTrip(t testing.TB, via Via, data []byte, count int) {
	for i, r := range e.routes {
		for range count {
			r.Commit(copy(r.Buffer(via, len(data)), data))
		}
		e.ports[i].Flush()
		var deadline mono.Time
		for left := count * len(data); left > 0; {
			list := e.ports[1-i].Receive(via != Frame)
			for k := range list {
				left -= len(list[k].Data)
			}
			if len(list) > 0 {
				continue
			}
			if deadline == 0 {
				deadline = mono.Now().Add(patience)
			} else if mono.Now() > deadline {
				t.Fatal("a packet was lost")
			}
		}
	}
}

func TestNoAllocation(t *testing.T) {
	for _, v6 := range []bool{false, true} {
		e := newEcho(t, XDP, v6)
		for via := range Train + 1 {
			data := packet(1000, 0)
			data[3] = byte(min(via, 1)) // the kernel's lane
			if n := testing.AllocsPerRun(500, func() { e.roundTrip(t, via, data, 3) }); n > 0 {
				t.Errorf("via %d, IPv6 %v: %v allocations", via, v6, n)
			}
		}
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	if !labtest.Isolated(t) {
		return
	}
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	peer := open(t, b.Namespace, Config{Mode: UDP})
	held := func() [2]int {
		fds, err := os.ReadDir("/proc/self/fd")
		labtest.Must(t, err)
		return [2]int{len(fds), runtime.NumGoroutine()}
	}
	before := held()
	for i := range 12 {
		p := open(t, a.Namespace, Config{Mode: Mode(i % 3), Accepts: true, Listen: netip.AddrPortFrom(netip.Addr{}, 7640)})
		// Every other one is closed while it still attaches.
		if r := routeTo(t, p, b.IPv4, peer); i%2 == 0 {
			awaitPath(t, p, r, "the path", func(path *Path) bool { return !path.Pending && path.XDP == (Mode(i%3) == XDP) })
		}
		if _, err := tryOpen(a.Namespace, Config{Listen: p.Addr()}); err == nil {
			t.Fatal("the port was not reserved")
		}
		labtest.Must(t, p.Close())
	}
	for deadline := time.Now().Add(patience); held()[0] > before[0] || held()[1] > before[1]; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("descriptors and goroutines went from %v to %v", before, held())
		}
	}
	if xdp := interfaceOf(t, a).Attrs().Xdp; xdp != nil && xdp.Attached {
		t.Error("the program is still attached")
	}
}

func BenchmarkIdleReceive(b *testing.B) {
	for name, mode := range map[string]Mode{"xdp": XDP, "udp": UDP} {
		b.Run(name, func(b *testing.B) {
			p := newEcho(b, mode, false).ports[0]
			for b.Loop() {
				p.Receive(false)
			}
		})
	}
}

// BenchmarkRoundTrip runs both ends on one core, so it shows cost and not latency.
func BenchmarkRoundTrip(b *testing.B) {
	for _, c := range []struct {
		name        string
		mode        Mode
		via         Via
		size, count int
	}{{"xdp", XDP, Frame, 96, 1}, {"udp", UDP, Single, 96, 1}, {"frames", XDP, Frame, 1472, 64}, {"trains", UDP, Train, 1472, 176}} {
		b.Run(c.name, func(b *testing.B) {
			e, data := newEcho(b, c.mode, false), packet(c.size, 0)
			b.SetBytes(int64(2 * c.size * c.count))
			for b.Loop() {
				e.roundTrip(b, c.via, data, c.count)
			}
		})
	}
}
