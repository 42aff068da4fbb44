package session

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

func TestProgressAgreesWithABitmap(t *testing.T) {
	for seed := range uint64(200) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var p progress
		var model [301]bool
		for range 100 {
			start := dice.Uint64N(280)
			s := span{start, start + 1 + dice.Uint64N(20)}
			if want := !slices.Contains(model[s.start:s.end], false); p.has(s) != want {
				t.Fatalf("seed %d: has(%v) is not %v in %+v", seed, s, want, p)
			}
			p.add(s)
			for i := s.start; i < s.end; i++ {
				model[i] = true
			}
			if want := slices.Index(model[:], false); p.whole != uint64(want) {
				t.Fatalf("seed %d: %+v, want %d whole", seed, p, want)
			}
		}
	}
}

func TestProgressRefusesOneGapTooMany(t *testing.T) {
	var p progress
	for i := range uint64(maxSpans) {
		if !p.add(span{10*i + 5, 10*i + 6}) {
			t.Fatalf("gap %d was refused", i)
		}
	}
	if p.add(span{8, 9}) || !p.add(span{6, 7}) || !p.add(span{0, 1}) {
		t.Errorf("at the limit, only what makes no gap must be taken")
	}
}

// Every packet is new once at most, and acknowledgements name only what came.
func TestSeenNeverTakesAPacketTwice(t *testing.T) {
	for seed := range uint64(50) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var s seen
		came := map[uint64]bool{}
		for i := range uint64(600) {
			n := i + dice.Uint64N(1+seed*10)
			if s.has(n) {
				if !came[n] && n >= s.floor {
					t.Fatalf("seed %d: %d is taken for a duplicate", seed, n)
				}
				continue
			}
			if came[n] {
				t.Fatalf("seed %d: %d is new twice", seed, n)
			}
			came[n] = true
			s.add(1, n)
			acked := ackedBy(t, &s)
			if slices.ContainsFunc(acked, func(n uint64) bool { return !came[n] }) || seed < 3 && !slices.Contains(acked, n) {
				t.Fatalf("seed %d: after %d, acknowledged %v", seed, n, acked)
			}
		}
	}
}

func TestAnAckShrinksAgainAfterALoss(t *testing.T) {
	var s seen
	for _, n := range []uint64{0, 1, 3} {
		s.add(1, n)
	}
	for range ackRepeats {
		if got := ackedBy(t, &s); !slices.Equal(got, []uint64{3, 1, 0}) {
			t.Fatalf("acknowledged %v", got)
		}
	}
	if got := ackedBy(t, &s); !slices.Equal(got, []uint64{3}) {
		t.Errorf("still acknowledges %v", got)
	}
}

func ackedBy(t *testing.T, s *seen) (numbers []uint64) {
	var body wire.Body
	if err := body.Parse(s.appendAck(wire.AppendReceived(nil, 0), wire.FastLane, 1)); err != nil {
		t.Fatal(err)
	}
	ack := body.Acks[wire.FastLane]
	next := uint64(ack.Largest()) + 1
	for i := range ack.Runs() {
		gap, length := ack.Run(i)
		next -= gap
		for range length {
			next--
			numbers = append(numbers, next)
		}
	}
	return numbers
}

func TestMTUSearchFindsEverySize(t *testing.T) {
	const local = 8972
	for path := basePacket; path <= local; path += 43 {
		m, probes := newMTUSearch(), 0
		for size := m.nextProbe(local); size > 0; size = m.nextProbe(local) {
			if probes++; size <= path {
				m.acked(&sentPacket{size: uint16(size), probe: true})
			} else {
				m.probeLost(mono.Time(1), size)
			}
		}
		if m.size != path || probes > 14*probeTries {
			t.Errorf("a path of %d bytes was taken for %d after %d probes", path, m.size, probes)
		}
	}
}

func TestBufferKeepsToTheBudget(t *testing.T) {
	h := &Host{Budget: 16 << 10}
	var b buffer
	for b.reserve(h, 100, false) {
		b.bytes = append(b.bytes, make([]byte, 100)...)
	}
	if h.Buffered > h.Budget || b.len() < h.Budget/2 {
		t.Errorf("holds %d bytes in %d", b.len(), h.Buffered)
	}
	if !b.reserve(h, 20<<10, true) || cap(b.bytes)-len(b.bytes) < 20<<10 {
		t.Errorf("the floor was refused")
	}
	b.discard(b.len())
	if b.trim(h); h.Buffered != 0 {
		t.Errorf("%d bytes are left", h.Buffered)
	}
}
