//go:build linux

package conformance

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// Promise 3: order.

func TestP03MessagesMatchInTheOrderPosted(t *testing.T) {
	// Short messages follow long ones, which they could overtake.
	message := func(i int) []byte { return pattern(i, []int{100 * kib, 1, 16 * kib, 0, 16*kib + 1, 64, 2000}[i%7]) }
	run(t, func(s *side) {
		p := s.Accept()
		for i := range s.Count(200) {
			m := s.Expect([]fabric.Match{anything, {From: p, Ignore: fabric.AnyTag}, {Tag: uint64(i % 2)}}[i%3], message(i))
			multiproc.Equal(s, "the message's Data", m.Data, uint64(i))
		}
	}, func(s *side) {
		p := s.Dial()
		for i := range s.Count(200) {
			s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Tag: uint64(i % 2), Data: uint64(i), Buf: message(i)})
		}
		s.Succeed(s.Count(200))
	})
}

func TestP03EarliestMatchingReceiveTakesTheMessage(t *testing.T) {
	tags := []uint64{0x21, 0x21, 0x21, 0x21, 0x99}
	run(t, func(s *side) {
		p := s.Accept()
		matches := []fabric.Match{{Tag: 0x99}, {Tag: 0x20, Ignore: 0xf}, {From: p, Tag: 0x21}, anything, {Tag: 0x21}}
		for id, m := range matches {
			s.Q.Post(fabric.Op{Kind: fabric.OpRecv, ID: uint64(id), Match: m})
		}
		s.Say("posted")
		for _, c := range s.Succeed(len(matches)) {
			multiproc.Equal(s, multiproc.Name("the message of receive", int(c.ID)), c.Message.Data, (c.ID+4)%5)
		}
	}, func(s *side) {
		p := s.Dial()
		s.Await("posted")
		for i, tag := range tags {
			s.Do(fabric.Op{Kind: fabric.OpSend, Peer: p, Tag: tag, Data: uint64(i)})
		}
	})
}

func TestP03ClaimSetsAMessageAsideAndProbeDoesNot(t *testing.T) {
	lengths := []int{100 * kib, 10, 20}
	run(t, func(s *side) {
		s.Accept()
		first, err := s.E.Claim(s.Ctx, anything)
		s.Must(err)
		multiproc.Equal(s, "the claimed length", first.Len, lengths[0])
		for range 2 {
			s.Eventually("the second message is there", func() bool {
				m, found, err := s.E.Probe(anything)
				s.Must(err)
				return found && m.Len == lengths[1]
			})
		}
		s.Expect(anything, pattern(1, lengths[1]))
		s.Expect(first.Match(), pattern(0, lengths[0]))
		s.Expect(anything, pattern(2, lengths[2]))
	}, func(s *side) {
		p := s.Dial()
		for i, n := range lengths {
			s.Q.Post(fabric.Op{Kind: fabric.OpSend, Peer: p, Buf: pattern(i, n)})
		}
		s.Succeed(len(lengths))
	})
}

func TestP03MessageFollowsEarlierRMA(t *testing.T) {
	const size, adds = 256 * kib, 20
	run(t, func(s *side) {
		mem := make([]byte, size+8)
		p := s.Accept()
		s.Share("key", mem, all)
		for round := range s.Count(20) {
			want := pattern(round, size)
			s.Expect(anything, nil)
			multiproc.Equal(s, "the counter", word(mem, size), uint64((round+1)*adds))
			s.Same("the region", mem[:size], want)
			s.Send(p, 0, nil)
		}
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		for round := range s.Count(20) {
			ops := []fabric.Op{{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: pattern(round, size)}}
			for range adds {
				ops = append(ops, fabric.Op{Kind: fabric.OpFetchAdd, Peer: p, Key: key, Offset: size, Operand: 1})
			}
			s.Do(append(ops, fabric.Op{Kind: fabric.OpSend, Peer: p})...)
			s.Expect(anything, nil)
		}
	})
}

func TestP03WriteNotifyDeliversAfterItsWrite(t *testing.T) {
	run(t, func(s *side) {
		mem := make([]byte, 2*mib)
		p := s.Accept()
		s.Share("key", mem, rma.Write)
		for _, n := range sizes {
			want := pattern(n, n)
			s.Expect(fabric.Match{Tag: uint64(n)}, []byte("placed"))
			s.Same("the region", mem[3:3+n], want)
			s.Send(p, 0, nil)
		}
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		for _, n := range sizes {
			s.Must(p.WriteNotify(s.Ctx, key, 3, pattern(n, n), uint64(n), []byte("placed")))
			s.Expect(anything, nil)
		}
	})
}

func TestP03WriteNotifyWithholdsItsMessageIfTheWriteFails(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		s.Must(s.Share("stale", make([]byte, mib), all).Close())
		s.Share("read only", make([]byte, mib), rma.Read)
		s.Expect(anything, []byte("the next message"))
	}, func(s *side) {
		p, readOnly, stale := s.Dial(), s.Key("read only"), s.Key("stale")
		for _, n := range []int{1, mib} {
			s.Refused(p.WriteNotify(s.Ctx, stale, 0, make([]byte, n), 0, []byte("stale")), rma.ErrBadKey)
			s.Refused(p.WriteNotify(s.Ctx, forge(s, readOnly, all, mib), 0, make([]byte, n), 0, []byte("denied")), rma.ErrDenied)
		}
		s.Send(p, 0, []byte("the next message"))
	})
}

func TestP03FenceOrdersRMA(t *testing.T) {
	const size = 256 * kib
	run(t, target(size), func(s *side) {
		p, key := s.Dial(), s.Key("key")
		for round := range s.Count(20) {
			// Each step is short and touches the end of the long one before it.
			long, short, got := pattern(round, size), pattern(-round-1, 8), make([]byte, size)
			done := s.Do(
				fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: long},
				fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Offset: size - 8, Buf: short, Fence: true},
				fabric.Op{Kind: fabric.OpRead, Peer: p, Key: key, Buf: got, Fence: true},
				fabric.Op{Kind: fabric.OpFetchAdd, Peer: p, Key: key, Offset: size - 8, Operand: 1, Fence: true},
			)
			s.Same("what was read", got, append(long[:size-8], short...))
			multiproc.Equal(s, "the word fetched last", done[3].Value, word(short, 0))
		}
	})
}

// In the lab the native protocol's packets are repeated late. Elsewhere only
// the back end's own repeats can show.
func TestP03LateDuplicateNeverTouchesMemory(t *testing.T) {
	const size, late = 8 * kib, 30 * time.Millisecond
	runTest(t, multiproc.Test{
		Prepare: func(t testing.TB, nw *lab.Network) {
			if setup := chosen; setup.Backend != "" && setup.Hardware() {
				return
			}
			im := labtest.Impair(t, nw, labtest.Faults{Duplicate: 0.5, Late: late})
			t.Cleanup(func() {
				if im.Counts().Duplicated == 0 {
					t.Error("no frame was duplicated")
				}
			})
		},
		Sides: multiproc.Sides{func(s *side) {
			mem := make([]byte, size+8)
			p := s.Accept()
			s.Share("key", mem, all)
			for range s.Count(40) {
				s.Expect(anything, nil)
				s.Send(p, 0, nil)
			}
			s.Expect(anything, nil)
			clear(mem[:size])
			s.Linger()
			s.Same("the cleared region", mem[:size], make([]byte, size))
			multiproc.Equal(s, "the counter", word(mem, size), uint64(s.Count(40)))
		}, func(s *side) {
			p, key := s.Dial(), s.Key("key")
			got := make([]byte, size)
			for round := range s.Count(40) {
				s.Must(p.WriteNotify(s.Ctx, key, 0, pattern(round, size), 0, nil))
				multiproc.Equal(s, "the word fetched", s.FetchAdd(p, key, size, 1), uint64(round))
				s.Expect(anything, nil)
				s.Must(p.Read(s.Ctx, key, 0, got))
				s.Same("what was read back", got, pattern(round, size))
			}
			clear(got)
			s.Send(p, 0, nil)
			s.Linger()
			s.Same("the cleared read buffer", got, make([]byte, size))
		}},
	})
}
