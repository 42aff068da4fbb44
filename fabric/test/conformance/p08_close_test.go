//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// Promise 8: Close delivers.

func playCloseDelivers(t *testing.T, closeIt func(s *side, p *fabric.Peer) error) {
	const messages = 12
	message := func(i int) []byte { return pattern(i, i*100) }
	run(t, func(s *side) {
		p := s.Accept()
		s.Await("closed")
		s.Kill(1)
		for i := range messages {
			s.Expect(fabric.Match{From: p}, message(i))
		}
		_, err := s.E.Recv(s.Ctx, fabric.Match{From: p}, nil)
		s.Fails(err, fabric.ErrPeerClosed)
		s.Fails(s.Ended(p), fabric.ErrPeerClosed)
		s.Refused(p.Send(s.Ctx, 0, nil), fabric.ErrPeerClosed)
	}, func(s *side) {
		p := s.Dial()
		for i := range messages {
			s.Send(p, 0, message(i))
		}
		s.Must(closeIt(s, p))
		s.Must(closeIt(s, p))
		s.Say("closed")
	})
}

func TestP08PeerCloseDeliversThenErrPeerClosed(t *testing.T) {
	playCloseDelivers(t, func(_ *side, p *fabric.Peer) error { return p.Close() })
}

func TestP08EndpointCloseDeliversThenErrPeerClosed(t *testing.T) {
	playCloseDelivers(t, func(s *side, _ *fabric.Peer) error { return s.E.Close() })
}

func TestP08CloseSaysWhenItCouldNotDeliver(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		peers := []*fabric.Peer{s.Connect(s.Address(1), nil), s.Connect(s.Address(1), nil)}
		s.Pause(1)
		for _, p := range peers {
			s.Send(p, 0, []byte("never taken"))
		}
		for _, closeIt := range []func() error{peers[0].Close, s.E.Close} {
			s.Within(timeout, "Close", func() {
				if _, ok := errors.AsType[*fabric.OpError](closeIt()); !ok {
					s.Error("Close gave no OpError, though the peer stood still")
				}
			})
		}
	}, victim)
}

func TestP08CloseFailsWhatIsPending(t *testing.T) {
	run(t, target(mib), func(s *side) {
		p, key := s.Dial(), s.Key("key")
		s.Q.Post(
			fabric.Op{Kind: fabric.OpRecv, Match: fabric.Match{From: p}},
			fabric.Op{Kind: fabric.OpSend, Peer: p, Buf: make([]byte, mib)},
		)
		s.Must(p.Close())
		s.Q.Post(everyKind(p, key)...)
		for _, c := range s.Take(2 + len(everyKind(p, key))) {
			s.Fails(c.Err, fabric.ErrClosed)
		}
		s.Fails(s.Ended(p), fabric.ErrClosed)

		s.Go(3, func(i int) {
			var err error
			switch i {
			case 0:
				_, err = s.E.Recv(s.Ctx, anything, nil)
			case 1:
				_, err = s.Q.Wait(s.Ctx, make([]fabric.Completion, 1))
			case 2:
				s.Linger()
				s.Must(s.E.Close())
				_, err = s.E.Connect(s.Ctx, s.Address(0), nil)
			}
			s.Fails(err, fabric.ErrClosed)
		})
	})
}

// hammer keeps writes of ever new bytes and fetch-adds in flight until one
// fails, says "hammering" once they flow, and returns the first error.
func hammer(s *side, p *fabric.Peer, key rma.Key) error {
	const writes = 4
	for round := 0; ; round++ {
		data := bytes.Repeat([]byte{byte(round%255 + 1)}, int(key.Len()))
		for range writes {
			s.Q.Post(
				fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: data},
				fabric.Op{Kind: fabric.OpFetchAdd, Peer: p, Key: key, Operand: 1},
			)
		}
		if round == 1 {
			s.Say("hammering")
		}
		for _, c := range s.Take(2 * writes) {
			if c.Err != nil {
				return c.Err
			}
		}
	}
}

// staysClear clears mem, and checks that it is still so when the hammer has stopped.
func staysClear(s *side, mem []byte) {
	s.Helper()
	clear(mem)
	s.Await("stopped")
	s.Linger()
	s.Same("the memory", mem, make([]byte, len(mem)))
}

func TestP08NothingLandsAfterDone(t *testing.T) {
	run(t, func(s *side) {
		mem := make([]byte, 256*kib)
		p := s.Accept()
		s.Share("key", mem, all)
		s.Await("hammering")
		s.Go(2, func(i int) {
			if i == 0 {
				s.Must(p.Close())
				return
			}
			<-p.Done()
			staysClear(s, mem)
		})
	}, func(s *side) {
		s.Fails(hammer(s, s.Dial(), s.Key("key")), fabric.ErrPeerClosed)
		s.Say("stopped")
	})
}
