package sim

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
)

// The times here are virtual, so the rates are exact and the same on every run.

const (
	gigabit = 125_000_000
	chunk   = 64 << 10
)

// pour has each of n hosts write to one for a while, and returns their shares of a gigabit.
func pour(t *testing.T, weather Weather, n int, span time.Duration) []float64 {
	s := newTestbed(t)
	weather.Rate = gigabit
	s.Weather = weather
	target := s.start("auto")
	key, _ := s.expose(target, chunk)
	counts := make([]int, n)
	senders, peers := make([]*Process, n), make([]*engine.Peer, n)
	for i := range n {
		senders[i] = s.start("auto")
		peers[i] = s.connect(senders[i], target)
	}
	for i := range n {
		for range 64 / n {
			s.repeat(senders[i], engine.Request{Kind: engine.Write, Peer: peers[i], Key: key, Buf: make([]byte, chunk)}, &counts[i])
		}
	}
	s.Run(span/4, nil)
	clear(counts)
	s.Run(span, nil)
	shares := make([]float64, n)
	for i, count := range counts {
		shares[i] = float64(count) * chunk / span.Seconds() / gigabit
	}
	return shares
}

func TestRandomLossCostsLittle(t *testing.T) {
	weather := Weather{Delay: 25 * time.Microsecond, Queue: 256 << 10}
	clean := pour(t, weather, 1, 200*time.Millisecond)[0]
	weather.Loss = 0.01
	lossy := pour(t, weather, 1, 200*time.Millisecond)[0]
	t.Logf("%.2f of the bottleneck, and %.2f at 1%% loss", clean, lossy)
	if clean < 0.85 || lossy < 0.7*clean {
		t.Fail()
	}
}

func TestEightSendersShareABottleneck(t *testing.T) {
	for _, queue := range []int{32 << 10, 512 << 10} {
		shares, sum := pour(t, Weather{Delay: 25 * time.Microsecond, Queue: queue}, 8, 500*time.Millisecond), 0.0
		for _, share := range shares {
			sum += share
		}
		t.Logf("a queue of %d bytes: %.2f in all, from %.3f", queue, sum, shares)
		if sum < 0.85 || slices.Min(shares) < sum/8/2 {
			t.Fail()
		}
	}
}

func TestALongPathIsFilled(t *testing.T) {
	if share := pour(t, Weather{Delay: 2 * time.Millisecond, Queue: 256 << 10}, 1, 400*time.Millisecond)[0]; share < 0.8 {
		t.Errorf("%.2f of the bottleneck", share)
	}
}

func TestReorderingIsNotTakenForLoss(t *testing.T) {
	weather := Weather{Delay: 100 * time.Microsecond, Queue: 256 << 10, Reorder: 0.3, Jitter: 300 * time.Microsecond}
	if share := pour(t, weather, 1, 200*time.Millisecond)[0]; share < 0.8 {
		t.Errorf("%.2f of the bottleneck", share)
	}
}

func TestARoundTripIsTwoPackets(t *testing.T) {
	s := newTestbed(t)
	a, b := s.start("xdp"), s.start("xdp")
	peer := s.connect(a, b)
	key, _ := s.expose(b, 64)
	s.record()
	const trips = 1000
	for range trips {
		s.call(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 64)})
	}
	if len(s.sent) != 2*trips || slices.ContainsFunc(s.sent, func(p Packet) bool { return p.Via != netio.Frame }) {
		t.Errorf("%d round trips took %d packets, or some were the kernel's", trips, len(s.sent))
	}
}

func TestEachLinkDoesWhatItIsBestAt(t *testing.T) {
	for _, c := range []struct {
		sender, receiver string
		want             netio.Via
	}{
		{"auto", "auto", netio.Batch},
		{"udp", "auto", netio.Batch},
		{"xdp", "auto", netio.Frame},
		{"auto", "xdp", netio.Frame},
	} {
		s := newTestbed(t)
		a, b := s.start(c.sender), s.start(c.receiver)
		peer := s.connect(a, b)
		key, _ := s.expose(b, 1<<20)
		s.record()
		op := s.call(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 1<<20)})
		others := slices.DeleteFunc(s.sent, func(p Packet) bool { return p.From != a.Host || p.Via == c.want })
		if op.Err != nil || len(others) > 4 {
			t.Errorf("%+v: %v, and %d packets went another way", c, op.Err, len(others))
		}
	}
}

func TestASmallOperationPassesALongOne(t *testing.T) {
	s := newTestbed(t)
	a, b := s.start("auto"), s.start("auto")
	peer := s.connect(a, b)
	key, _ := s.expose(b, 16<<20)
	var long int
	s.repeat(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 16<<20)}, &long)
	for _, size := range []int{8, 100 << 10} {
		if op := s.call(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, size)}); op.Err != nil || long > 0 {
			t.Errorf("%d bytes: %v, after %d long writes", size, op.Err, long)
		}
	}
}

func TestAnIdleSessionSendsOnlyKeepalives(t *testing.T) {
	s := newTestbed(t)
	peer := s.connect(s.start("auto"), s.start("auto"))
	s.record()
	const timeouts = 100
	s.Run(timeouts*peerTimeout, nil)
	// Three packets for each of 16 probes in a timeout, and five for each of either end's 4 renewals in a second.
	if peer.Err() != nil || len(s.sent) > (3*16+5*2*4)*timeouts {
		t.Errorf("%v, and %d packets in %d timeouts", peer.Err(), len(s.sent), timeouts)
	}
}

// The pause passes for a round trip, by which the next loss must not be timed.
func TestALossAfterAPauseIsRepairedSoon(t *testing.T) {
	const pause = peerTimeout * 4 / 10
	d := newDialogue(t, "auto")
	d.b.Pause(pause)
	d.send(d.a, d.toB, []byte("ping"))
	d.expect(d.b, []byte("ping"))
	d.send(d.b, d.toA, []byte("pong"))
	d.expect(d.a, []byte("pong"))

	lost, start := false, d.Now()
	d.Tap = func(p *Packet) bool {
		passes := lost || !bytes.Contains(p.Data, []byte("lost"))
		lost = lost || !passes
		return passes
	}
	d.send(d.a, d.toB, []byte("lost"))
	d.expect(d.b, []byte("lost"))
	if took := d.Now().Sub(start); !lost || took > peerTimeout/16 {
		t.Errorf("lost: %v, and delivered after %v", lost, took)
	}
}
