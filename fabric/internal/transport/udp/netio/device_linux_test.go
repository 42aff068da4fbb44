package netio

import (
	"bytes"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/bpf"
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

func xdpFlow(t testing.TB, from Port, ip netip.Addr, to Port) *flow {
	t.Helper()
	return newFlow(t, from, ip, to).await(t, "AF_XDP", byXDP)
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
				f := xdpFlow(t, from, ip, to)
				r := f.routes[0]
				if path := r.Path(); path.MaxFrame != mtu-overhead(ip) || path.Device != lab.Interface || path.Why != "" {
					t.Errorf("path %+v", path)
				}
				for _, size := range []int{20, 21, 777, r.Path().MaxFrame} {
					got := carry(t, from, r, to, size)
					if got.XDP != (to == fast) || got.Local != ip || got.Remote != netip.AddrPortFrom(source, from.Addr().Port()) {
						t.Errorf("%d bytes to %v came from %v to %v, XDP %v", size, ip, got.Remote, got.Local, got.XDP)
					}
				}
				if !f.carry(t, 1, 100).XDP {
					t.Error("the answer missed AF_XDP")
				}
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
		f := xdpFlow(t, from, to.Addr().Addr(), to)
		if got, answer := f.carry(t, 0, 64), f.carry(t, 1, 64); answer.Remote != to.Addr() || got.XDP != (mode == XDP) {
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
	r := xdpFlow(t, from, nw.Hosts[1].IPv4, to).routes[0]
	d, used := r.(*route).device, map[int]bool{}
	for _, d.sender = range d.lease.Sockets {
		queue(t, r, Frame, packetOf(r, 64))
		from.Flush()
		sockets, deadline := to.(*port).devices[0].lease.Sockets, mono.Now().Add(timeout)
		for !slices.ContainsFunc(sockets, (*xsk.Socket).Pending) && mono.Now() < deadline {
			sleep(to, deadline)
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

func TestOnlyTheKernelsAnswerGrantsALease(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	f := xdpFlow(t, xdpPort(t, nw.Hosts[0]), nw.Hosts[1].IPv4, xdpPort(t, nw.Hosts[1]))
	p, r := f.ports[0], f.routes[0]
	bypassed := f.carry(t, 1, 64)
	p.Expire(mono.Now().Add(LeaseTerm))
	answer := f.carry(t, 1, 64)
	if path := r.Path(); !bypassed.XDP || answer.XDP || path.XDP || path.Receives || path.Reason != NoLease || !path.Leasable {
		t.Fatalf("once the lease has run out, the path is %+v and XDP is %v", path, answer.XDP)
	}
	sent := keepalive(p, r)
	datagrams(t, f.ports[1], 1)
	p.Receive()
	stranger := answer
	stranger.Remote = netip.AddrPortFrom(answer.Remote.Addr(), 1)
	for name, a := range map[string]*Arrival{"AF_XDP": &bypassed, "a stranger": &stranger} {
		if r.Renew(sent, LeaseTerm, a); r.Path().XDP {
			t.Errorf("an answer by %s granted a lease", name)
		}
	}
	r.Renew(sent, time.Hour, &answer)
	if p.Expire(sent.Add(LeaseTerm / 2)); !r.Path().XDP {
		t.Errorf("the answer granted no lease: %+v", r.Path())
	}
	if p.Expire(sent.Add(LeaseTerm)); r.Path().XDP {
		t.Error("the lease outlasts its term")
	}
}

func TestAFullBucketLeavesPacketsToTheKernel(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	p, peer := xdpPort(t, nw.Hosts[0]), open(t, nw.Hosts[1].Namespace, Config{Mode: UDP})
	f := newFlow(t, p, nw.Hosts[1].IPv4, peer)
	var last *bpf.Session
	for i := range uint64(bpf.BucketSessions) {
		last = p.(*port).table.Add(f.routes[0].(*route).id|(i+1)<<40, new(bpf.Session))
	}
	f.await(t, "the reason", func(path *Path) bool { return path.Inbound.Reason == TableFull })
	if f.carry(t, 1, 64).XDP {
		t.Error("a packet came by AF_XDP")
	}
	last.Remove()
	f.await(t, "the free entry", func(path *Path) bool { return path.Receives })
}

func TestARefusedFlushIsShownAndCounted(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a := nw.Hosts[0]
	f := xdpFlow(t, xdpPort(t, a), nw.Hosts[1].IPv4, open(t, nw.Hosts[1].Namespace, Config{Mode: UDP}))
	p, r := f.ports[0], f.routes[0]
	queue(t, r, Frame, packet(64, 0))
	labtest.Must(t, a.SetUp(lab.Interface, false))
	p.Flush()
	labtest.Must(t, a.SetUp(lab.Interface, true))
	awaitPath(t, p, r, "the refusal", func(path *Path) bool { return path.Reason == SendFailed })
	if drops(p)["send_failed"] != 1 {
		t.Errorf("drops %v", drops(p))
	}
	keepalive(p, r)
	awaitPath(t, p, r, "the recovery", func(path *Path) bool { return path.Reason != SendFailed })
}

func TestAgentsComeAndGo(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	var log bytes.Buffer
	p := open(t, a.Namespace, Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	peer := open(t, b.Namespace, Config{Mode: UDP})
	flows := []*flow{newFlow(t, p, b.IPv4, peer), newFlow(t, p, b.IPv6, peer)}
	r := flows[0].routes[0]
	check := func(xdp bool) {
		t.Helper()
		for _, f := range flows {
			f.await(t, "a change of link", func(path *Path) bool { return path.XDP == xdp && !path.Pending() })
			if f.carry(t, 0, 64); f.carry(t, 1, 64).XDP != xdp {
				t.Errorf("the arrival's XDP is not %v", xdp)
			}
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
	f := newFlow(t, second, b.IPv4, peer).await(t, "a refusal", byKernel)
	r := f.routes[0]
	if !strings.Contains(r.Path().Why, "queue") {
		t.Errorf("why: %s", r.Path().Why)
	}
	carry(t, second, r, peer, 64)
	labtest.Must(t, first.Close())
	f.await(t, "the queue", byXDP)
	carry(t, second, r, peer, 64)
}

func TestKeepalivesFindTheNextHopsNewAddress(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	for _, family := range []string{"ipv4", "ipv6"} {
		for key, value := range map[string]string{"base_reachable_time_ms": "50", "delay_first_probe_time": "0", "retrans_time_ms": "50"} {
			labtest.Must(t, a.Sysctl("net."+family+".neigh.lab0."+key, value))
		}
	}
	from, to := xdpPort(t, a), open(t, b.Namespace, Config{Mode: UDP})
	for i, ip := range []netip.Addr{b.IPv4, b.IPv6} {
		r := xdpFlow(t, from, ip, to).routes[0]
		// Nothing announces the new address.
		moved := mac{2, 0, 0, 0, 7, byte(i)}
		labtest.Must(t, b.Netlink.LinkSetHardwareAddr(interfaceOf(t, b), moved[:]))
		// Once the kernel gives the old one up, it waits for the next datagram.
		for deadline := mono.Now().Add(timeout); r.(*route).template.nextHop() != moved; sleep(from, mono.Now().Add(10*time.Millisecond)) {
			if from.Receive(); mono.Now() > deadline {
				t.Fatalf("the new address was not learnt: %+v", r.Path())
			}
			keepalive(from, r)
		}
		if r.Path().XDP {
			t.Error("the new next hop is used before it has answered")
		}
		for len(to.Receive()) > 0 {
		}
	}
}

func TestPathFollowsTheInterface(t *testing.T) {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	from, to := xdpPort(t, a), open(t, b.Namespace, Config{Mode: UDP})
	f, l := xdpFlow(t, from, b.IPv4, to), interfaceOf(t, a)
	r := f.routes[0]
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
	follow("a lost carrier", b.SetUp(lab.Interface, false), failing("no carrier"))
	follow("the carrier", b.SetUp(lab.Interface, true), sized(1400))
	follow("a larger MTU", a.SetMTU(lab.Interface, 1500), sized(1500))
	carry(t, from, r, to, 1472)
	follow("the link's going down", a.SetUp(lab.Interface, false), failing(`"lab0", which leads to 198.18.0.2, is down`))
	fresh := routeTo(t, from, b.IPv4, to)
	if keepalive(from, fresh); !failing("is down")(fresh.Path()) {
		t.Errorf("a new route's path is %+v", fresh.Path())
	}
	labtest.Must(t, a.Netlink.LinkDel(l))
	await(t, from, "the sockets to go", func([]Arrival) bool { return len(from.(*port).devices) == 0 })
	before := drops(from)["send_no_route"]
	queue(t, r, Frame, packet(64, 0))
	if from.Flush(); drops(from)["send_no_route"] == before {
		t.Errorf("drops %v", drops(from))
	}
}

// newEcho returns a flow between two ports that this goroutine drives.
func newEcho(t testing.TB, mode Mode, v6 bool) *flow {
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b, ip := nw.Hosts[0], nw.Hosts[1], nw.Hosts[1].IPv4
	if v6 {
		ip = b.IPv6
	}
	return newFlow(t, open(t, a.Namespace, Config{Mode: mode}), ip, open(t, b.Namespace, Config{Mode: mode})).
		await(t, "the path", func(path *Path) bool { return !path.Pending() && path.XDP == (mode == XDP) })
}

func (f *flow) roundTrip(t testing.TB, via Via, data []byte, count int) {
	for i, r := range f.routes {
		for range count {
			r.Commit(copy(r.Buffer(via, len(data)), data))
		}
		f.ports[i].Flush()
		var deadline mono.Time
		for left := count * len(data); left > 0; {
			list := f.ports[1-i].Receive()
			for k := range list {
				left -= len(list[k].Data)
			}
			if len(list) > 0 {
				continue
			}
			if deadline == 0 {
				deadline = mono.Now().Add(timeout)
			} else if mono.Now() > deadline {
				t.Fatal("a packet was lost")
			}
		}
	}
}

func TestNoAllocation(t *testing.T) {
	for _, v6 := range []bool{false, true} {
		e := newEcho(t, XDP, v6)
		for via := range Batch + 1 {
			e.renew(t)
			data := packetOf(e.routes[0], 1000)
			data[3] = byte(min(via, 1)) // the mark for the socket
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
	sleeper := newPoller(t)
	before := held()
	for i := range 12 {
		p := open(t, a.Namespace, Config{Mode: Mode(i % 3), Poller: sleeper, Accepts: true, Listen: netip.AddrPortFrom(netip.Addr{}, 7640)})
		// Every other one is closed while it still attaches.
		if f := newFlow(t, p, b.IPv4, peer); i%2 == 0 {
			f.await(t, "the path", func(path *Path) bool { return !path.Pending() && path.XDP == (Mode(i%3) == XDP) })
		}
		if _, err := tryOpen(t, a.Namespace, Config{Listen: p.Addr(), Poller: sleeper}); err == nil {
			t.Fatal("the port was not reserved")
		}
		labtest.Must(t, p.Close())
	}
	for deadline := time.Now().Add(timeout); held()[0] > before[0] || held()[1] > before[1]; time.Sleep(10 * time.Millisecond) {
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
				p.Receive()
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
	}{{"xdp", XDP, Frame, 96, 1}, {"udp", UDP, Single, 96, 1}, {"frames", XDP, Frame, 1472, 64}, {"batches", UDP, Batch, 1472, 176}} {
		b.Run(c.name, func(b *testing.B) {
			e := newEcho(b, c.mode, false)
			data := packetOf(e.routes[0], c.size)
			for _, r := range e.routes {
				r.(*route).until = mono.Now().Add(time.Hour)
				r.(*route).resolve()
			}
			b.SetBytes(int64(2 * c.size * c.count))
			for b.Loop() {
				e.roundTrip(b, c.via, data, c.count)
			}
		})
	}
}
