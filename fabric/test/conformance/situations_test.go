//go:build linux

package conformance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Five situations in which users of other fabrics meet a hang, a crash or a bare number.

func TestSituation1ServerReadsAClientThatNamedNoAddress(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		p, key := receiveKey(s)
		got := make([]byte, key.Len())
		s.Must(p.Read(s.Ctx, key, 0, got))
		s.Same("the client's memory", got, pattern(1, mib))
		if ip := netip.MustParseAddrPort(p.Addr()).Addr(); ip.IsUnspecified() || ip.IsLoopback() != s.Loopback() {
			s.Errorf("the client is at %v", ip)
		}
	}, func(s *side) {
		sendKey(s, s.Dial(), s.Register(pattern(1, mib), rma.Read).Key())
	})
}

func sendKey(s *side, p *fabric.Peer, key rma.Key) {
	b, err := key.MarshalBinary()
	s.Must(err)
	s.Send(p, 0, b)
}

func receiveKey(s *side) (p *fabric.Peer, key rma.Key) {
	b := make([]byte, rma.KeySize)
	m, err := s.E.Recv(s.Ctx, anything, b)
	s.Must(err)
	s.Must(key.UnmarshalBinary(b))
	return m.From, key
}

func TestSituation2RefusedRejectedAndUnansweredDiffer(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		s.Open()
		connect := func(addr string, limit time.Duration, kind error, words ...string) {
			s.Within(limit, "failing to connect", func() {
				_, err := s.E.Connect(s.Ctx, addr, []byte("version 1"))
				multiproc.Equal(s, "the error's Addr", s.Fails(err, kind, append(words, addr)...).Addr, addr)
			})
		}
		closed := multiproc.Hear[string](s, "closed")
		connect(closed, timeout/2, fabric.ErrRefused, "nothing listens at "+closed)
		connect(s.Address(1), timeout/2, fabric.ErrRejected, "version 1 is too old")
		s.Pause(1)
		connect(s.Address(1), timeout, fabric.ErrUnreachable)
	}, func(s *side) {
		s.Config.Admit = func(p *fabric.Peer) ([]byte, error) { return nil, fmt.Errorf("%s is too old", p.Hello()) }
		s.Listen()
		host, _, _ := net.SplitHostPort(s.E.Addr())
		// A port that is free, and stays so: the kernel never picks one this low by itself.
		s.Say("closed", net.JoinHostPort(host, "7639"))
	})
}

func TestSituation3ServerWritesBackToAStranger(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		p, key := receiveKey(s)
		for _, nobody := range []*fabric.Peer{nil, {}, fabric.Message{}.From} {
			for _, err := range append(access(s, nobody, key, all, 0, 8), nobody.Send(s.Ctx, 0, nil), nobody.Flush(s.Ctx)) {
				s.Refused(err, fabric.ErrInvalid)
			}
		}
		s.Q.Post(fabric.Op{}, fabric.Op{Kind: fabric.OpWrite, Key: key})
		for _, c := range s.Take(2) {
			s.Refused(c.Err, fabric.ErrInvalid)
		}
		for _, err := range access(s, p, rma.Key{}, all, 0, 8) {
			s.Refused(err, rma.ErrBadKey)
		}
		s.Must(p.WriteNotify(s.Ctx, key, 0, pattern(1, mib), 0, []byte("answered")))
	}, func(s *side) {
		p, mem := s.Dial(), make([]byte, mib)
		sendKey(s, p, s.Register(mem, all).Key())
		s.Expect(anything, []byte("answered"))
		s.Same("the answer", mem, pattern(1, mib))
	})
}

func TestSituation4DoneNeverOvertakesReadsOrWrites(t *testing.T) {
	const pieces, piece = 8, 64 * kib
	run(t, func(s *side) {
		p := s.Accept()
		for round := range s.Count(16) {
			// On "done" the owner takes its memory back at once, as a real program would.
			source, sink, want := pattern(round, pieces*piece), make([]byte, pieces*piece), pattern(-round, pieces*piece)
			from, to := s.Register(source, rma.Read), s.Register(sink, rma.Write)
			sendKey(s, p, from.Key())
			sendKey(s, p, to.Key())
			s.Expect(anything, []byte("done"))
			clear(source)
			s.Same("what was written", sink, want)
			s.Must(errors.Join(from.Close(), to.Close()))
		}
	}, func(s *side) {
		p := s.Dial()
		for round := range s.Count(16) {
			_, from := receiveKey(s)
			_, to := receiveKey(s)
			got, data := make([]byte, pieces*piece), pattern(-round, pieces*piece)
			for off := 0; off < len(got); off += piece {
				s.Q.Post(
					fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: to, Offset: int64(off), Buf: data[off:][:piece]},
					fabric.Op{Kind: fabric.OpRead, Peer: p, Key: from, Offset: int64(off), Buf: got[off:][:piece]},
				)
			}
			s.Send(p, 0, []byte("done"))
			s.Succeed(2 * pieces)
			s.Same("what was read", got, pattern(round, pieces*piece))
		}
	})
}

func TestSituation5SecondProcessOnTheHostOfASleeper(t *testing.T) {
	visit := func(s *side) {
		key := s.Key(multiproc.Name("key", s.Index))
		if s.Index == 1 && s.Backend == "xdp" {
			s.Config.Backend = "auto" // the sleeper has the interface's queues, and "xdp" takes nothing less
		}
		s.Open()
		var p *fabric.Peer
		s.Within(s.Time(time.Second), "connecting", func() { p = s.Dial() })
		useRegion(s, p, key)
	}
	runTest(t, multiproc.Test{Hosts: []int{0, 0, 1}, Sides: multiproc.Sides{func(s *side) {
		s.Listen()
		s.Share("key 1", make([]byte, mib), all)
		s.Share("key 2", make([]byte, mib), all)
	}, visit, visit}})
}
