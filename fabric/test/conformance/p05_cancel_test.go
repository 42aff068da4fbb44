//go:build linux

package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 5: cancelling.

// soon returns a context that ends at some point of an operation's life, from
// before it is posted to after it would have ended.
func soon(s *side, round int) (context.Context, context.CancelFunc) {
	return context.WithTimeout(s.Ctx, s.Time(time.Duration(round%8*(round%8))*20*time.Microsecond))
}

func TestP05FailedOperationHadNoEffectUnlessInDoubt(t *testing.T) {
	const slot = 32 * kib
	type outcome struct{ Done, Failed bool } // neither: in doubt
	run(t, func(s *side) {
		mem := make([]byte, s.Count(100)*slot)
		s.Listen()
		s.Share("key", mem, all)
		for i, o := range multiproc.Hear[[]outcome](s, "outcomes") {
			got, want := mem[i*slot:][:slot], pattern(i, slot)
			if i%2 == 1 {
				clear(want[8:])
			}
			if o.Failed {
				clear(want)
			}
			if o.Done || o.Failed {
				s.Same(fmt.Sprintf("the memory of operation %d, %+v,", i, o), got, want)
			}
		}
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		var outcomes []outcome
		for i := range s.Count(100) {
			data := pattern(i, slot)
			ctx, cancel := soon(s, i/2)
			var err error
			if i%2 == 0 {
				err = p.Write(ctx, key, int64(i*slot), data)
			} else {
				_, err = p.FetchAdd(ctx, key, int64(i*slot), word(data, 0))
			}
			cancel()
			if err != nil {
				s.Fails(err, context.DeadlineExceeded)
			}
			outcomes = append(outcomes, outcome{err == nil, err != nil && !errors.Is(err, fabric.ErrInDoubt)})
		}
		if !slices.ContainsFunc(outcomes, func(o outcome) bool { return !o.Done }) {
			s.Error("nothing was cancelled")
		}
		s.Must(p.Flush(s.Ctx))
		s.Linger()
		s.Say("outcomes", outcomes)
	})
}

func TestP05MessageArrivesWholeOrNotAtAll(t *testing.T) {
	const last = 1 << 40
	message := func(tag uint64) []byte { return pattern(int(tag), []int{100, 16 * kib, 300 * kib}[tag%3]) }
	run(t, func(s *side) {
		s.Accept()
		arrived, buf := map[uint64]bool{}, make([]byte, 300*kib)
		for !arrived[last] {
			m, err := s.E.Recv(s.Ctx, anything, buf)
			s.Must(err)
			s.Same("the message", buf[:m.Len], message(m.Tag))
			multiproc.Equal(s, "having arrived before", arrived[m.Tag], false)
			arrived[m.Tag] = true
		}
		for tag, sent := range multiproc.Hear[map[uint64]bool](s, "certain") {
			multiproc.Equal(s, multiproc.Name("the arrival of message", int(tag)), arrived[tag], sent)
		}
	}, func(s *side) {
		p, certain := s.Dial(), map[uint64]bool{}
		for i := range s.Count(120) {
			data := message(uint64(i))
			ctx, cancel := soon(s, i)
			err := p.Send(ctx, uint64(i), data)
			cancel()
			clear(data)
			if err != nil {
				s.Fails(err, context.DeadlineExceeded)
			}
			if !errors.Is(err, fabric.ErrInDoubt) {
				certain[uint64(i)] = err == nil
			}
		}
		s.Send(p, last, message(last))
		s.Say("certain", certain)
	})
}

func TestP05CancelledRecvLosesNoMessage(t *testing.T) {
	message := func(i int) []byte { return pattern(i, []int{100, 16 * kib, 300 * kib}[i%3]) }
	run(t, func(s *side) {
		s.Accept()
		buf := make([]byte, 300*kib)
		ctx, cancel := soon(s, 7)
		_, err := s.E.Recv(ctx, anything, buf)
		cancel()
		s.Refused(err, context.DeadlineExceeded)
		s.Say("cancelled")
		for i := range s.Count(90) {
			// Each message is given up on twice at most, so that the test ends on any machine.
			var m fabric.Message
			for try := range 2 {
				ctx, cancel := soon(s, i+try)
				m, err = s.E.Recv(ctx, anything, buf)
				if cancel(); err == nil {
					break
				}
				s.Fails(err, context.DeadlineExceeded)
			}
			if err != nil {
				m, err = s.E.Recv(s.Ctx, anything, buf)
				s.Must(err)
			}
			s.Same(multiproc.Name("message", i), buf[:m.Len], message(i))
		}
	}, func(s *side) {
		p := s.Dial()
		s.Await("cancelled")
		for i := range s.Count(90) {
			s.Send(p, 0, message(i))
		}
	})
}

func TestP05CancelReturnsAndKeepsThePeer(t *testing.T) {
	run(t, target(mib), func(s *side) {
		p, key := s.Dial(), s.Key("key")
		useRegion(s, p, key)
		s.Pause(0)
		ops := everyKind(p, key)
		s.Q.Post(ops...)
		s.Linger()
		if s.Hardware() {
			// The device may hold on to the buffers until the peer runs again.
			s.Q.Cancel(0)
			s.Resume(0)
			s.Take(len(ops))
		} else {
			s.Within(0, "cancelling", func() {
				multiproc.Equal(s, "Cancel", s.Q.Cancel(0), true)
				for _, c := range s.Take(len(ops)) {
					// The paused side's XDP program may have answered an atomic by itself.
					if c.Err != nil || c.Kind != fabric.OpFetchAdd && c.Kind != fabric.OpCompareSwap {
						s.Fails(c.Err, context.Canceled)
					}
				}
			})
			s.Resume(0)
		}
		multiproc.Equal(s, "Cancel with nothing pending", s.Q.Cancel(0), false)
		s.Ping(p)
		useRegion(s, p, key)
	})
}

// everyKind returns one operation of each kind that needs an answer from p,
// whose region has at least a MiB.
func everyKind(p *fabric.Peer, key rma.Key) []fabric.Op {
	return []fabric.Op{
		{Kind: fabric.OpRecv, Match: fabric.Match{From: p, Tag: 1}},
		{Kind: fabric.OpClaim, Match: fabric.Match{From: p, Tag: 2}},
		{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: make([]byte, mib)},
		{Kind: fabric.OpRead, Peer: p, Key: key, Buf: make([]byte, mib)},
		{Kind: fabric.OpFetchAdd, Peer: p, Key: key},
		{Kind: fabric.OpCompareSwap, Peer: p, Key: key},
		{Kind: fabric.OpWriteNotify, Peer: p, Key: key, Buf: make([]byte, mib), Tag: 3},
		{Kind: fabric.OpSend, Peer: p, Buf: make([]byte, mib), Tag: 4},
		{Kind: fabric.OpFlush, Peer: p},
	}
}

func TestP05CancelledConnectLeavesNoPeer(t *testing.T) {
	run(t, target(kib), func(s *side) {
		addr := s.Address(0)
		s.Open()
		s.Pause(0)
		ctx, cancel := context.WithTimeout(s.Ctx, 100*time.Millisecond)
		defer cancel()
		s.Within(100*time.Millisecond, "a cancelled connect", func() {
			_, err := s.E.Connect(ctx, addr, nil)
			s.Fails(err, context.DeadlineExceeded, addr)
		})
		s.Resume(0)
		s.Ping(s.Dial())
		multiproc.Equal(s, "the number of peers", len(s.E.Peers()), 1)
	})
}
