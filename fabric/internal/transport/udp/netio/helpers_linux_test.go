package netio

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/mono"
)

// patience bounds every wait. Only a failing test spends it.
const patience = 30 * time.Second

// tryOpen opens a port in n, or in this namespace if n is nil.
func tryOpen(n *lab.Namespace, cfg Config) (p Port, err error) {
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
	p, err := tryOpen(n, cfg)
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, p.Close()) })
	return p
}

func loopback(t testing.TB, ip string) Port {
	t.Helper()
	return open(t, nil, Config{Mode: UDP, Listen: netip.AddrPortFrom(netip.MustParseAddr(ip), 0)})
}

func routeTo(t testing.TB, from Port, ip netip.Addr, to Port) Route {
	t.Helper()
	r, err := from.Route(netip.AddrPortFrom(ip, to.Addr().Port()), netip.Addr{})
	labtest.Must(t, err)
	return r
}

// await gives p's arrivals to done, also when there are none, until it is content.
func await(t testing.TB, p Port, what string, done func([]Arrival) bool) {
	t.Helper()
	// Sleeping to the deadline proves that whatever we wait for wakes the port.
	deadline := mono.Now().Add(patience)
	for !done(p.Receive(false)) {
		if p.Arm() {
			p.Sleep(deadline)
		}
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
func byKernel(p *Path) bool { return !p.XDP && !p.Pending }

// datagrams collects n of them, splitting trains.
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

// packet makes a payload that the XDP program redirects.
func packet(size, seed int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i*7 + seed + i>>8)
	}
	copy(b, []byte{0xFA, 1, 1, 0})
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
	want := packet(size, size)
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
