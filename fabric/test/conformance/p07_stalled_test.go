//go:build linux

package conformance

import (
	"context"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
)

// stalledSender announces two long messages and a short one, which Data numbers.
func stalledSender(s *side) {
	s.Config.PeerTimeout = time.Hour
	p := s.Dial()
	for i, n := range stalledLengths {
		s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Data: uint64(i), Buf: pattern(i, n)})
	}
	s.Must(p.Flush(s.Ctx))
	s.Say("announced")
	s.Succeed(len(stalledLengths))
}

var stalledLengths = []int{mib, 64 * kib, 8}

const liveMessages = 200

func liveSender(s *side) {
	p := s.Dial()
	s.Await("go")
	for i := range liveMessages {
		s.Send(p, 0, pattern(i, 8+i%2*32*kib))
	}
}

// No timeout ends these tests' stopped peer, so a receive that stays with it hangs.
func playStalled(t *testing.T, receiver func(*side)) {
	run(t, func(s *side) {
		s.Config.PeerTimeout = time.Hour
		s.Listen()
		s.Await("announced")
		s.Pause(1)
		receiver(s)
	}, stalledSender, liveSender)
}

func expectLive(s *side, from int) {
	buf := make([]byte, mib)
	for i := from; i < liveMessages; i++ {
		m, err := s.E.Recv(s.Ctx, anything, buf)
		s.Must(err)
		s.Same("the live peer's message", buf[:m.Len], pattern(i, 8+i%2*32*kib))
	}
}

func expectStalled(s *side) {
	s.Resume(1)
	for i, n := range stalledLengths {
		multiproc.Equal(s, "the message's number", s.Expect(anything, pattern(i, n)).Data, uint64(i))
	}
}

func TestP07StoppedPeersLongMessageHoldsUpNoOther(t *testing.T) {
	t.Run("waiting", func(t *testing.T) {
		playStalled(t, func(s *side) {
			s.Say("go")
			s.Eventually("the live peer's message waits", func() bool { return s.E.Stats().Unreceived > len(stalledLengths) })
			expectLive(s, 0)
			expectStalled(s)
		})
	})
	t.Run("short deadlines", func(t *testing.T) {
		playStalled(t, func(s *side) {
			s.Say("go")
			s.Eventually("a live peer's message is received", func() bool {
				ctx, cancel := context.WithTimeout(s.Ctx, 10*time.Millisecond)
				defer cancel()
				_, err := s.E.Recv(ctx, anything, make([]byte, mib))
				return err == nil
			})
			expectLive(s, 1)
			expectStalled(s)
		})
	})
	t.Run("arriving", func(t *testing.T) {
		playStalled(t, func(s *side) {
			for range 2 {
				s.Q.Post(fabric.Op{Kind: fabric.OpRecv, Match: anything, Buf: make([]byte, mib)})
			}
			s.NothingCompletes("the sender is stopped")
			s.NothingCompletes("the sender is stopped")
			s.Say("go")
			s.Succeed(2)
			expectLive(s, 2)
			expectStalled(s)
		})
	})
}

func TestP07StoppedPeersMessagesKeepTheirOrder(t *testing.T) {
	playStalled(t, func(s *side) {
		for i := range stalledLengths {
			s.Q.Post(fabric.Op{Kind: fabric.OpRecv, ID: uint64(i), Match: anything, Buf: make([]byte, mib)})
		}
		// The short message has been received, so those before it must stay with their receives.
		done := s.Succeed(1)
		s.Say("go")
		s.NothingCompletes("the sender is stopped")
		s.NothingCompletes("the sender is stopped")
		expectLive(s, 0)
		s.Resume(1)
		for _, c := range append(done, s.Succeed(2)...) {
			multiproc.Equal(s, "the message's length", c.Message.Len, stalledLengths[c.ID])
		}
	})
}
