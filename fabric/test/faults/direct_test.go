//go:build linux

package faults

import (
	"errors"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// allocate tells the other sides the key of a page from Alloc, of which the first word is zero.
func allocate(s *side) *rma.Region {
	r, err := s.E.Alloc(4*kib, rma.Read|rma.Atomic)
	s.Must(err)
	copy(r.Bytes()[8:], pattern(1, 4*kib))
	s.Say("key", r.Key())
	return r
}

func awaitDirect(s *side, p *fabric.Peer, key rma.Key) {
	s.Eventually("the XDP program answers", func() bool {
		s.Must(p.Read(s.Ctx, key, 0, make([]byte, 8)))
		return p.Stats().Direct > 0
	})
}

func TestAStoppedProcessIsServedWhileItsLeaseRuns(t *testing.T) {
	runOn(t, multiproc.Test{Sides: multiproc.Sides{func(s *side) {
		s.Listen()
		word := allocate(s).Bytes()[:8]
		added := multiproc.Hear[uint64](s, "added")
		if got := region.FetchAdd(word, 0); got != added && got != added+1 { // the last is in doubt
			s.Fatalf("the word is %d after %d additions", got, added)
		}
	}, func(s *side) {
		timeout := s.ShortTimeout()
		p, key, got := s.Dial(), s.Key("key"), make([]byte, 256)
		want := pattern(1, 4*kib)[1:257]
		awaitDirect(s, p, key)
		s.Pause(0)
		var added uint64
		var err error
		s.Within(timeout*4/3, "giving the stopped peer up", func() {
			for ; ; added++ {
				if err = p.Read(s.Ctx, key, 9, got); err != nil {
					return
				}
				s.Same("the read", got, want)
				var found uint64
				if found, err = p.FetchAdd(s.Ctx, key, 0, 1); err != nil {
					return
				}
				multiproc.Equal(s, "the word fetched", found, added)
			}
		})
		if !errors.Is(err, fabric.ErrPeerLost) || added < 100 {
			s.Fatalf("after %d additions: %v", added, err)
		}
		s.Resume(0)
		s.Say("added", added)
	}}}, auto, xdp)
}

func TestDirectAtomicsTakeEffectOnceInChaos(t *testing.T) {
	const own = 1 << 32
	count := func(s *side) uint64 { return uint64(s.Count(1000)) }
	runOn(t, multiproc.Test{Prepare: impair(chaos), Sides: multiproc.Sides{func(s *side) {
		s.Listen()
		word, added := allocate(s).Bytes()[:8], uint64(0)
		s.Eventually("the peer has finished", func() bool {
			for range 1000 {
				added += own
				region.FetchAdd(word, own)
			}
			return s.Heard("finished")
		})
		s.Linger()
		multiproc.Equal(s, "the word", region.FetchAdd(word, 0), added+count(s))
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		awaitDirect(s, p, key)
		for i := range count(s) {
			multiproc.Equal(s, "the peer's share of the word", s.FetchAdd(p, key, 0, 1)%own, i)
		}
		s.Logf("%+v", p.Stats().Traffic)
		s.Say("finished")
	}}}, auto)
}
