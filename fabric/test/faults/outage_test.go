//go:build linux

package faults

import (
	"errors"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

const transferSize = 4 * mib

// transfers returns long operations of every kind on p, which never run out.
func transfers(p *fabric.Peer, key rma.Key) func(i int) fabric.Op {
	source := make([]byte, transferSize)
	return func(i int) fabric.Op {
		op := fabric.Op{Peer: p, Key: key, Buf: source}
		op.Kind = []fabric.OpKind{fabric.OpWrite, fabric.OpRead, fabric.OpSend, fabric.OpRecv}[i%4]
		if op.Kind == fabric.OpRead || op.Kind == fabric.OpRecv {
			op.Match.From, op.Buf = p, make([]byte, transferSize)
		}
		return op
	}
}

// exchange trades long transfers with a peer that does the same, until one
// fails. It returns once all have ended, with the errors.
func exchange(s *side, p *fabric.Peer) (errs []error) {
	s.Share(multiproc.Name("key", s.Index), make([]byte, transferSize), multiproc.All)
	next := transfers(p, s.Key(multiproc.Name("key", 1-s.Index)))
	pipeline(s, 8, func(i int) (fabric.Op, bool) { return next(i), errs == nil }, func(c fabric.Completion) {
		if c.Err != nil {
			errs = append(errs, c.Err)
		}
		s.Say(multiproc.Name("flowing", s.Index))
	})
	return errs
}

// slowLinks keeps transfers in flight for long enough to be caught in the middle.
func slowLinks(t testing.TB, nw *lab.Network) {
	for _, h := range nw.Hosts {
		labtest.Bottleneck(t, nw, h, 200e6, 5*time.Millisecond)
	}
}

// playLoss has side 0 lose side 1 in mid-transfer, while it serves side 2.
// Side 3 takes the place of side 1 if it is told to.
func playLoss(t *testing.T, lose func(s *side)) {
	survivor := func(s *side) {
		timeout := s.ShortTimeout()
		s.Listen()
		s.Echo()
		s.Share("bystander's key", make([]byte, 8), rma.Atomic)
		p := s.Connect(s.Address(1), nil)
		ended := make(chan []error, 1)
		s.Go(2, func(i int) {
			if i == 0 {
				defer close(ended)
				ended <- exchange(s, p)
				return
			}
			s.Await("flowing 0")
			s.Await("flowing 1")
			s.Await("watching")
			lose(s)
			s.Within(timeout*4/3, "ending every operation", func() {
				errs := <-ended
				for _, err := range errs {
					s.Fails(err, fabric.ErrPeerLost)
				}
				if !errors.Is(errors.Join(errs...), fabric.ErrInDoubt) {
					s.Errorf("no operation was caught in the middle: %v", errs)
				}
			})
		})
		multiproc.Equal(s, "the lost peer's pending operations", p.Stats().Pending, 0)
		s.Say("over")
		s.Resume(1) // if it lives, its own operations must end too
	}
	victim := func(s *side) {
		s.ShortTimeout()
		for _, err := range exchange(s, s.Accept()) {
			s.Fails(err, fabric.ErrPeerLost)
		}
	}
	bystander := func(s *side) {
		timeout := s.ShortTimeout()
		p, key := s.Dial(), s.Key("bystander's key")
		s.Say("watching")
		for i, over := 0, false; !over; i++ {
			over = s.Heard("over")
			s.Within(timeout/4, "a bystander's round trips", func() {
				s.Ping(p)
				multiproc.Equal(s, "the word fetched", s.FetchAdd(p, key, 0, 1), uint64(i))
			})
		}
	}
	successor := func(s *side) {
		s.Config.Listen = s.Address(1)
		s.Eventually("it is clear whether to restart", func() bool { return s.Heard("restart") || s.Heard("over") })
		if s.Heard("restart") {
			s.Listen()
			s.Await("over")
			multiproc.Equal(s, "the new process's peers", len(s.E.Peers()), 0)
		}
	}
	run(t, multiproc.Test{Cuts: true, Hosts: []int{0, 1, 2, 1}, Prepare: slowLinks, Sides: multiproc.Sides{survivor, victim, bystander, successor}})
}

func TestKillInMidTransfer(t *testing.T) { playLoss(t, func(s *side) { s.Kill(1) }) }

func TestStopInMidTransfer(t *testing.T) { playLoss(t, func(s *side) { s.Pause(1) }) }

func TestCutInMidTransfer(t *testing.T) { playLoss(t, func(s *side) { s.Cut(1) }) }

func TestRestartInMidTransfer(t *testing.T) {
	playLoss(t, func(s *side) {
		s.Kill(1)
		s.Say("restart")
		s.Address(3)
	})
}

// playOutage checks that messages, writes and atomics all arrive, once and in
// order, across an outage of more than half of PeerTimeout.
func playOutage(t *testing.T, outage func(s *side, length time.Duration)) {
	const timeout, length, size = 5 * time.Second, 2750 * time.Millisecond, 256 * kib
	message := func(i int) []byte { return pattern(i, []int{10, 5 * kib, size}[i%3]) }
	run(t, multiproc.Test{Cuts: true, Prepare: slowLinks, Sides: multiproc.Sides{func(s *side) {
		s.Config.PeerTimeout = timeout
		p, key := s.Connect(s.Address(1), nil), s.Key("key")
		s.Go(2, func(worker int) {
			if worker == 1 {
				s.Await("flowing")
				outage(s, length)
				s.Say("over")
				return
			}
			var longest time.Duration
			for i, last := 0, false; !last; i++ {
				last = s.Heard("over")
				start := time.Now()
				s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Offset: 8, Buf: pattern(-i, size)})
				multiproc.Equal(s, "the word fetched", s.FetchAdd(p, key, 0, 1), uint64(i))
				s.Send(p, 0, message(i))
				s.Expect(multiproc.Any, message(i))
				s.Succeed(1)
				longest = max(longest, time.Since(start))
				s.Say("flowing")
			}
			if longest < length*9/10 {
				s.Errorf("the outage held traffic up for only %v", longest)
			}
			s.Must(p.Close())
		})
	}, func(s *side) {
		s.Config.PeerTimeout = timeout
		mem, buf := make([]byte, 8+size), make([]byte, size)
		p := s.Accept()
		s.Share("key", mem, multiproc.All)
		for i := 0; ; i++ {
			m, err := s.E.Recv(s.Ctx, fabric.Match{From: p}, buf)
			if err != nil {
				s.Fails(err, fabric.ErrPeerClosed)
				return
			}
			s.Same("the message", buf[:m.Len], message(i))
			s.Same("the write", mem[8:], pattern(-i, size))
			if err := p.Send(s.Ctx, 0, buf[:m.Len]); err != nil {
				s.Fails(err, fabric.ErrPeerClosed)
			}
		}
	}}})
}

func TestShortCutLosesNothing(t *testing.T) {
	playOutage(t, func(s *side, length time.Duration) {
		s.Cut(1)
		time.Sleep(length)
		s.Mend()
	})
}

func TestShortStopLosesNothing(t *testing.T) {
	playOutage(t, func(s *side, length time.Duration) { s.Freeze(length, 1) })
}
