//go:build linux

package conformance

import (
	"errors"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 7: nothing hangs on a lost peer.

// The side to be lost is 1, since only a far side can be cut off.

func victim(s *side) {
	s.ShortTimeout()
	target(mib)(s)
}

// outlive connects to side 1, calls lose, and checks that every operation on
// that peer ends in time, whether it was posted before the loss or after.
func outlive(s *side, lose func()) {
	timeout := s.ShortTimeout()
	p, key := s.Connect(s.Address(1), nil), s.Key("key")
	useRegion(s, p, key)
	before, after := everyKind(p, key), everyKind(p, key)
	before = []fabric.Op{before[0], before[1], before[7]} // those that wait for the peer's program
	s.Q.Post(before...)
	s.Must(p.Flush(s.Ctx))
	s.Q.Post(fabric.Op{Kind: fabric.OpRecv, Match: anything, ID: 1})
	lose()

	s.Within(timeout*4/3, "giving the peer up", func() {
		s.Q.Post(after...)
		for _, c := range s.Take(len(before) + len(after)) {
			// A device, or the XDP program, may serve RMA for a process that stands still.
			served := c.Kind == fabric.OpFetchAdd || c.Kind == fabric.OpCompareSwap ||
				s.Hardware() && (c.Kind == fabric.OpWrite || c.Kind == fabric.OpRead || c.Kind == fabric.OpWriteNotify)
			if c.Err != nil || !served || !s.Heard("paused") {
				s.Fails(c.Err, fabric.ErrPeerLost, p.Addr())
			}
		}
		s.Fails(s.Ended(p), fabric.ErrPeerLost)
	})
	s.Within(0, "using the lost peer", func() {
		s.Refused(p.Send(s.Ctx, 0, nil), fabric.ErrPeerLost)
		s.Refused(p.Write(s.Ctx, key, 0, []byte{1}), fabric.ErrPeerLost)
		_, err := s.E.Recv(s.Ctx, fabric.Match{From: p}, nil)
		s.Refused(err, fabric.ErrPeerLost)
	})
	s.NothingCompletes("a receive from any peer outlives one of them")
	multiproc.Equal(s, "the number of peers", len(s.E.Peers()), 0)
}

func TestP07DeadPeerFailsItsOperations(t *testing.T) {
	run(t, func(s *side) { outlive(s, func() { s.Kill(1) }) }, victim)
}

func TestP07SilentPeerFailsItsOperations(t *testing.T) {
	run(t, func(s *side) {
		outlive(s, func() {
			s.Say("paused")
			s.Pause(1)
		})
	}, victim)
}

func TestP07CutOffPeerFailsItsOperations(t *testing.T) {
	runTest(t, multiproc.Test{Cuts: true, Sides: multiproc.Sides{func(s *side) {
		outlive(s, func() { s.Cut(1) })
		s.Mend()
	}, victim}})
}

// restart takes over the address of side 1 once that has been killed.
func restart(s *side) {
	s.Config.Listen = s.Address(1)
	s.Await("killed")
	s.Listen()
}

func TestP07RestartedPeerFailsItsOperations(t *testing.T) {
	runTest(t, multiproc.Test{Hosts: []int{0, 1, 1}, Sides: multiproc.Sides{func(s *side) {
		outlive(s, func() {
			s.Kill(1)
			s.Say("killed")
			s.Address(2)
		})
	}, victim, restart}})
}

func TestP07IdlePeerIsGivenUpOnlyWhenLost(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		p := s.Connect(s.Address(1), nil)
		time.Sleep(timeout * 3 / 2)
		s.Ping(p)
		s.Pause(1)
		s.Within(timeout*4/3, "giving the peer up", func() { s.Fails(s.Ended(p), fabric.ErrPeerLost) })
	}, victim)
}

func TestP07NothingOldReachesARestartedProcess(t *testing.T) {
	runTest(t, multiproc.Test{Hosts: []int{0, 1, 1}, Sides: multiproc.Sides{func(s *side) {
		s.ShortTimeout()
		old, oldKey := s.Connect(s.Address(1), nil), s.Key("key")
		useRegion(s, old, oldKey)
		s.Kill(1)
		s.Q.Post(
			fabric.Op{Kind: fabric.OpSend, Peer: old, Buf: []byte("old"), Sync: true},
			fabric.Op{Kind: fabric.OpWrite, Peer: old, Key: oldKey, Buf: pattern(1, kib)},
		)
		s.Say("killed")
		s.Await("new key")
		p := s.Connect(s.Address(2), nil)
		s.Refused(p.Write(s.Ctx, oldKey, 0, pattern(1, kib)), rma.ErrBadKey)
		for _, c := range s.Take(2) {
			s.Fails(c.Err, fabric.ErrPeerLost)
		}
		s.Send(p, 0, []byte("new"))
	}, victim, func(s *side) {
		restart(s)
		mem := make([]byte, mib)
		s.Share("new key", mem, all)
		s.Expect(anything, []byte("new"))
		s.Same("the new region", mem, make([]byte, mib))
		multiproc.Equal(s, "the number of peers", len(s.E.Peers()), 1)
	}}})
}

func TestP07WakingEndpointAppliesNothingFromAPeerThatGaveItUp(t *testing.T) {
	run(t, func(s *side) {
		s.ShortTimeout()
		p, key := s.Connect(s.Address(1), nil), s.Key("key")
		s.Must(p.Write(s.Ctx, key, 0, []byte{0}))
		s.Pause(1)
		err := p.Write(s.Ctx, key, 0, pattern(1, kib))
		s.Fails(s.Ended(p), fabric.ErrPeerLost)
		s.Resume(1)
		// A device places a write without its process.
		s.Say("may be placed", s.Hardware() && (err == nil || errors.Is(err, fabric.ErrInDoubt)))
	}, func(s *side) {
		s.ShortTimeout()
		mem := make([]byte, kib)
		p := s.Accept()
		s.Share("key", mem, all)
		placed := multiproc.Hear[bool](s, "may be placed")
		s.Fails(s.Ended(p), fabric.ErrPeerLost)
		if !placed {
			s.Same("the region", mem, make([]byte, kib))
		}
	})
}

func TestP07WakingEndpointKeepsAPeerThatAnswers(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		p := s.Connect(s.Address(1), nil)
		s.Ping(p)
		s.Freeze(timeout*3/2, 0, 1) // as when the host of both is suspended
		s.Ping(p)
		useRegion(s, p, s.Key("key"))
	}, victim)
}
