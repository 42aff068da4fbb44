//go:build linux

package conformance

import (
	"bytes"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 4: completion.

func TestP04EagerSendNeedsNoReceive(t *testing.T) {
	run(t, func(s *side) {
		s.Accept()
		s.Await("sent")
		s.Expect(anything, pattern(1, s.E.Limits().MaxEager))
	}, func(s *side) {
		p := s.Dial()
		s.Pause(0)
		s.Within(0, "an eager send to a paused peer", func() { s.Send(p, 0, pattern(1, s.E.Limits().MaxEager)) })
		s.Resume(0)
		s.Say("sent")
	})
}

func TestP04LongOrSyncSendWaitsForItsReceive(t *testing.T) {
	run(t, func(s *side) {
		s.Accept()
		s.Await("still waiting")
		s.Expect(anything, pattern(1, s.E.Limits().MaxEager+1))
		s.Expect(anything, []byte("sync"))
	}, func(s *side) {
		p := s.Dial()
		s.Q.Post(
			fabric.Op{Kind: fabric.OpSend, Peer: p, Buf: pattern(1, s.E.Limits().MaxEager+1)},
			fabric.Op{Kind: fabric.OpSend, Peer: p, Buf: []byte("sync"), Sync: true},
		)
		s.Must(p.Flush(s.Ctx))
		s.NothingCompletes("nothing was received")
		s.Say("still waiting")
		s.Succeed(2)
	})
}

func TestP04SendReturnsOnceItsBufferIsFree(t *testing.T) {
	run(t, func(s *side) {
		s.Accept()
		s.Linger() // the first messages wait for their receives
		for _, n := range sizes {
			multiproc.Equal(s, "the tag", s.Expect(anything, pattern(n, n)).Tag, ^uint64(n))
		}
	}, func(s *side) {
		p := s.Dial()
		for _, n := range sizes {
			data := pattern(n, n)
			s.Send(p, ^uint64(n), data)
			clear(data)
		}
	})
}

func TestP04FlushReturnsOnceThePeerHasEverything(t *testing.T) {
	const messages = 10
	run(t, func(s *side) {
		mem := make([]byte, mib)
		p := s.Accept()
		s.Share("key", mem, all)
		s.Await("flushed")
		s.Kill(1) // whatever had not arrived never will
		multiproc.Equal(s, "the number of unreceived messages", p.Stats().Unreceived, messages)
		s.Same("the region", mem, pattern(1, mib))
		for i := range messages {
			s.Expect(anything, pattern(i, kib))
		}
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		s.Pause(0)
		for i := range messages {
			s.Send(p, 0, pattern(i, kib))
		}
		s.Q.Post(fabric.Op{Kind: fabric.OpFlush, Peer: p})
		s.NothingCompletes("the peer is paused")
		s.Resume(0)
		s.Succeed(1)
		s.Q.Post(fabric.Op{Kind: fabric.OpWrite, Peer: p, Key: key, Buf: pattern(1, mib)})
		s.Must(p.Flush(s.Ctx))
		s.Say("flushed")
	})
}

func TestP04RMAReturnsOnceItHasTakenEffect(t *testing.T) {
	run(t, target(2*mib), func(s *side) {
		// No order holds between two connections, so the witness sees only what has happened.
		writer, witness, key := s.Dial(), s.Dial(), s.Key("key")
		for _, n := range sizes {
			want, got := pattern(n, n), make([]byte, n)
			s.Must(writer.Write(s.Ctx, key, 9, want))
			tail := n - min(n, 8)
			s.Must(witness.Read(s.Ctx, key, int64(9+tail), got[tail:]))
			s.Same("the end of the write", got[tail:], want[tail:])
			s.Must(witness.Read(s.Ctx, key, 9, got))
			s.Same("the write", got, want)
			before := s.FetchAdd(writer, key, 0, 1)
			multiproc.Equal(s, "the word", s.FetchAdd(witness, key, 0, 0), before+1)
		}
	})
}

func TestP04EachOperationCompletesExactlyOnce(t *testing.T) {
	run(t, target(64*kib), func(s *side) {
		p, key := s.Dial(), s.Key("key")
		// They end in every way: by success, by mistake, by Cancel and by Close.
		count := s.Count(900)
		for id := range count {
			op := fabric.Op{
				Kind: fabric.OpSend + fabric.OpKind(id%9), ID: uint64(id), Peer: p, Key: key,
				Buf: make([]byte, []int{8, 3000, 20 * kib, 128 * kib}[id%4]),
			}
			if s.Q.Post(op); id%5 == 0 && !s.Hardware() {
				s.Q.Cancel(uint64(id - id%10))
			}
		}
		done := s.Take(count / 4)
		_ = p.Close() // sends that it could not deliver are beside the point
		s.Must(s.Q.Close())
		done = append(done, s.Take(count-len(done))...)
		seen := map[uint64]bool{}
		for _, c := range done {
			if seen[c.ID] || c.Kind != fabric.OpSend+fabric.OpKind(c.ID%9) {
				s.Fatalf("a repeated or mislabelled completion: %+v", c)
			}
			seen[c.ID] = true
		}
		s.NothingCompletes("every operation has completed")
		_, err := s.Q.Wait(s.Ctx, done)
		s.Fails(err, fabric.ErrClosed)
	})
}

func TestP04BufferIsNeverTouchedAfterCompletion(t *testing.T) {
	const size = 2 * mib
	run(t, func(s *side) {
		source, sink := pattern(1, size), make([]byte, size)
		s.Listen()
		s.Share("sink", sink, rma.Write)
		s.Share("source", source, rma.Read)
		s.Await("finished")
		if bytes.Contains(sink, []byte("too late")) {
			s.Error("a write read its buffer after it had completed")
		}
	}, func(s *side) {
		source, sink := s.Key("source"), s.Key("sink")
		late := bytes.Repeat([]byte("too late"), size/8)
		var buffers [][]byte
		for round := range 6 {
			p, buf := s.Dial(), make([]byte, size)
			op := fabric.Op{Kind: fabric.OpRead, Peer: p, Key: source, Buf: buf}
			if round%2 == 1 {
				op.Kind, op.Key = fabric.OpWrite, sink
			}
			s.Q.Post(op)
			time.Sleep(time.Duration(round/2) * 300 * time.Microsecond)
			s.Q.Cancel(0)
			s.Take(1)
			copy(buf, late)
			buffers = append(buffers, buf)
		}
		s.Linger()
		for _, buf := range buffers {
			s.Same("a buffer that was given back", buf, late)
		}
		s.Say("finished")
	})
}
