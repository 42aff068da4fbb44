package netio

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/mono"
)

// timeout bounds every wait. Only a failing test spends it.
const timeout = 30 * time.Second

func newPoller(t testing.TB) *poller.Set {
	s, err := poller.New()
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, s.Close()) })
	return s
}

// tryOpen opens a port in n, or in this namespace if n is nil.
func tryOpen(t testing.TB, n *lab.Namespace, cfg Config) (p Port, err error) {
	if cfg.Poller == nil {
		cfg.Poller = newPoller(t)
	}
	if n == nil {
		return Open(cfg)
	}
	err = n.Do(func() error {
		p, err = Open(cfg)
		return err
	})
	return p, err
}

func open(t testing.TB, n *lab.Namespace, cfg Config) Port {
	t.Helper()
	p, err := tryOpen(t, n, cfg)
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, p.Close()) })
	return p
}

func loopback(t testing.TB, ip string) Port {
	t.Helper()
	return open(t, nil, Config{Mode: UDP, Listen: netip.AddrPortFrom(netip.MustParseAddr(ip), 0)})
}

// sessions numbers the tests' sessions, and keepalives their keepalives.
var sessions, keepalives atomic.Uint64

// routeTo opens a route.
func routeTo(t testing.TB, from Port, ip netip.Addr, to Port) Route {
	t.Helper()
	r, err := from.Route(sessions.Add(2), netip.AddrPortFrom(ip, to.Addr().Port()), nil)
	labtest.Must(t, err)
	return r
}

// keepalive sends one, and returns when.
func keepalive(p Port, r Route) mono.Time {
	now := mono.Now()
	p.Expire(now)
	r.Keepalive(now, be.AppendUint64(nil, keepalives.Add(1)))
	return now
}

// A flow is the two routes of one session.
type flow struct {
	ports  [2]Port
	routes [2]Route
}

func newFlow(t testing.TB, from Port, ip netip.Addr, to Port) *flow {
	t.Helper()
	r := routeTo(t, from, ip, to)
	keepalive(from, r)
	hello := datagrams(t, to, 1)[0]
	back, err := to.Route(r.(*route).id, hello.Remote, &hello)
	labtest.Must(t, err)
	return &flow{[2]Port{from, to}, [2]Route{r, back}}
}

// renew has each end's keepalive answered.
func (f *flow) renew(t testing.TB) {
	t.Helper()
	for i, p := range f.ports {
		sent, other := keepalive(p, f.routes[i]), f.ports[1-i]
		datagrams(t, other, 1)
		queue(t, f.routes[1-i], Single, []byte("answer"))
		other.Flush()
		f.routes[i].Renew(sent, LeaseTerm, &datagrams(t, p, 1)[0])
	}
}

// await renews until the dialer's path is as wanted, and the other's is decided.
func (f *flow) await(t testing.TB, what string, ok func(*Path) bool) *flow {
	t.Helper()
	for deadline := time.Now().Add(timeout); ; time.Sleep(time.Millisecond) {
		if f.renew(t); ok(f.routes[0].Path()) && !f.routes[1].Path().Pending() {
			return f
		}
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s, the paths are %+v and %+v", what, *f.routes[0].Path(), *f.routes[1].Path())
		}
	}
}

// carry sends a frame from end i to the other.
func (f *flow) carry(t testing.TB, i, size int) Arrival {
	t.Helper()
	return carry(t, f.ports[i], f.routes[i], f.ports[1-i], size)
}

// sleep waits for p as an endpoint does.
func sleep(p Port, until mono.Time) { p.(*port).sleeper.Sleep(min(until, p.Arm())) }

// await gives p's arrivals to done, also when there are none, until it is content.
func await(t testing.TB, p Port, what string, done func([]Arrival) bool) {
	t.Helper()
	// Sleeping to the deadline proves that whatever we wait for wakes the port.
	deadline := mono.Now().Add(timeout)
	for !done(p.Receive()) {
		sleep(p, deadline)
		if mono.Now() >= deadline {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func awaitPath(t testing.TB, p Port, r Route, what string, ok func(*Path) bool) {
	t.Helper()
	reached := false
	defer func() {
		if !reached {
			t.Logf("the path is %+v", *r.Path())
		}
	}()
	await(t, p, what, func([]Arrival) bool { return ok(r.Path()) })
	reached = true
}

func byXDP(p *Path) bool    { return p.XDP }
func byKernel(p *Path) bool { return !p.XDP && !p.Pending() }

// datagrams collects n of them, splitting batches.
func datagrams(t testing.TB, p Port, n int) (got []Arrival) {
	t.Helper()
	await(t, p, fmt.Sprint(n, " datagrams"), func(list []Arrival) bool {
		for _, a := range list {
			for data := a.Data; len(data) > 0; data = data[len(a.Data):] {
				a.Data = bytes.Clone(data[:min(a.Segment, len(data))])
				got = append(got, a)
			}
		}
		return len(got) >= n
	})
	return got
}

// packet makes a payload with xfab's header.
func packet(size, seed int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i*7 + seed + i>>8)
	}
	copy(b, []byte{0xFA, 1, 1, 0})
	return b
}

// packetOf is a packet of r's session.
func packetOf(r Route, size int) []byte {
	b := packet(size, size)
	binary.LittleEndian.PutUint64(b[4:], r.(*route).id)
	return b
}

func queue(t testing.TB, r Route, via Via, data []byte) {
	t.Helper()
	b := r.Buffer(via, len(data))
	if b == nil {
		t.Fatal("the link is full")
	}
	r.Commit(copy(b, data))
}

// carry sends one frame and checks that it arrives whole.
func carry(t testing.TB, from Port, r Route, to Port, size int) Arrival {
	t.Helper()
	want := packetOf(r, size)
	queue(t, r, Frame, want)
	from.Flush()
	got := datagrams(t, to, 1)[0]
	if !bytes.Equal(got.Data, want) {
		t.Fatalf("sent %d bytes, and %d others arrived", size, len(got.Data))
	}
	return got
}

func drops(p Port) map[string]uint64 {
	counts := map[string]uint64{}
	p.Drops(counts)
	return counts
}
