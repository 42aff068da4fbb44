package udp

import (
	"math/rand/v2"
	"slices"
	"testing"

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
			if s.start > p.whole {
				p.addBeyond(s)
			} else {
				p.whole = max(p.whole, s.end)
				for _, later := range p.beyond {
					if later.start <= p.whole {
						p.whole = max(p.whole, later.end)
					}
				}
				p.dropReached()
			}
			for i := s.start; i < s.end; i++ {
				model[i] = true
			}
			if want := slices.Index(model[:], false); p.whole != uint64(want) || len(p.beyond) > 0 && p.beyond[0].start <= p.whole {
				t.Fatalf("seed %d: %+v, want %d whole", seed, p, want)
			}
		}
	}
}

func TestProgressRefusesOneGapTooMany(t *testing.T) {
	var p progress
	for i := range uint64(maxGaps) {
		if !p.addBeyond(span{10*i + 5, 10*i + 6}) {
			t.Fatalf("gap %d was refused", i)
		}
	}
	if p.addBeyond(span{8, 9}) || !p.addBeyond(span{6, 7}) {
		t.Errorf("at the limit, only what makes no gap must be taken")
	}
}

func TestMTUSearchFindsEverySize(t *testing.T) {
	const local = 8972
	for path := basePacket; path <= local; path += 43 {
		const now = mono.Time(1)
		m, probes := mtuSearch{size: basePacket}, 0
		for size := m.nextProbe(now, local); size > 0; size = m.nextProbe(now, local) {
			if probes++; size <= path {
				m.probeArrived()
			} else {
				m.overtaken(now, now)
			}
		}
		if m.size != path || probes > 14*probeTries {
			t.Errorf("a path of %d bytes was taken for %d after %d probes", path, m.size, probes)
		}
	}
}
