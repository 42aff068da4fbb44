//go:build linux

package conformance

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
)

// Promise 11: memory is bounded.

// The flood is eight times the budget.
const budget, floodSize, floodCount = 2 * mib, 8 * kib, 2048

// flood posts more messages than the peer has room for, and waits until they stall.
// It returns how many of them have completed.
func flood(s *side, p *fabric.Peer) (completed int) {
	data := pattern(1, floodSize)
	for i := range floodCount {
		s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Data: uint64(i), Buf: data})
	}
	done := make([]fabric.Completion, floodCount)
	for {
		s.Linger()
		n, err := s.Q.Poll(done)
		s.Must(err)
		for _, c := range done[:n] {
			s.Must(c.Err)
		}
		if completed += n; n == 0 {
			return completed
		}
	}
}

// hoarder has a small budget, and receives nothing but pings.
func hoarder(s *side) {
	s.Config.Budget = budget
	target(64 * kib)(s)
}

func TestP11OneBudgetBoundsAllPeers(t *testing.T) {
	const peers = 4
	run(t, func(s *side) {
		hoarder(s)
		s.Eventually("the flood has stalled", func() bool {
			stalled, stats := s.Heard("stalled"), s.E.Stats()
			if stats.Buffered > budget || stats.Unreceived*floodSize > budget {
				s.Fatalf("%d bytes and %d messages are held, with a budget of %d", stats.Buffered, stats.Unreceived, budget)
			}
			return stalled && stats.Unreceived >= peers && stats.Buffered > 0
		})
	}, func(s *side) {
		for range peers {
			flood(s, s.Dial())
		}
		s.Say("stalled")
	})
}

func TestP11EveryPeerHasAFloor(t *testing.T) {
	run(t, func(s *side) {
		hoarder(s)
		s.Expect(fabric.Match{Tag: 1}, pattern(2, s.E.Limits().MaxEager))
	}, func(s *side) {
		for range 3 {
			flood(s, s.Dial())
		}
		late := s.Dial()
		s.Send(late, 1, pattern(2, s.E.Limits().MaxEager))
	})
}

func TestP11SlowReceiverSlowsItsSender(t *testing.T) {
	run(t, func(s *side) {
		hoarder(s)
		s.Await("stalled")
		want := pattern(1, floodSize)
		for i := range s.Count(floodCount) {
			multiproc.Equal(s, "the message's Data", s.Expect(fabric.Match{}, want).Data, uint64(i))
		}
	}, func(s *side) {
		p := s.Dial()
		completed := flood(s, p)
		if completed*floodSize > budget || p.Stats().CreditStalls == 0 {
			s.Errorf("%d sends completed with no receive, and %d stalls were counted", completed, p.Stats().CreditStalls)
		}
		s.Say("stalled")
		s.Succeed(max(s.Count(floodCount)-completed, 0))
	})
}

func TestP11UnreceivedMessagesDoNotBlockRMA(t *testing.T) {
	run(t, func(s *side) {
		hoarder(s)
		p := s.Accept()
		useRegion(s, p, s.Key("back"))
	}, func(s *side) {
		p := s.Dial()
		flood(s, p)
		useRegion(s, p, s.Key("key"))
		s.Share("back", make([]byte, 64*kib), all)
	})
}

func TestP11UnreceivedMessagesDoNotBlockControlTraffic(t *testing.T) {
	run(t, func(s *side) {
		s.ShortTimeout()
		hoarder(s)
		p := s.Accept()
		s.Await("stalled")
		s.Send(p, 0, pattern(1, mib)) // its acknowledgement comes from the stalled side
		s.Fails(s.Ended(p), fabric.ErrPeerClosed)
	}, func(s *side) {
		timeout := s.ShortTimeout()
		p := s.Dial()
		flood(s, p)
		s.Say("stalled")
		s.Expect(anything, pattern(1, mib))
		time.Sleep(timeout * 5 / 4) // keepalives pass
		s.Must(p.Err())
		s.Must(p.Close())
	})
}

func TestP11UnreceivedMessagesDoNotBlockAnotherPeer(t *testing.T) {
	run(t, func(s *side) {
		hoarder(s)
		s.Expect(fabric.Match{Tag: 1}, pattern(1, mib))
	}, func(s *side) {
		flood(s, s.Dial())
		s.Say("stalled")
	}, func(s *side) {
		s.Await("stalled")
		p := s.Dial()
		for range s.Count(200) {
			s.Ping(p)
		}
		s.Send(p, 1, pattern(1, mib))
	})
}
