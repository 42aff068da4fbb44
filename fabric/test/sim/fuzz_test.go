package sim

import (
	"bytes"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// FuzzLiveSession feeds a busy session packets that have its id and a right
// checksum, and so get past the listener. That may well end the session, but must
// not panic, hang, touch memory without its key, or disturb another peer.
func FuzzLiveSession(f *testing.F) {
	s, x, _ := busySession(f)
	s.record()
	x.post()
	s.Run(time.Millisecond, nil)
	for _, p := range s.sent[:min(len(s.sent), 200)] {
		if body := p.Data[wire.HeaderSize : len(p.Data)-wire.ChecksumSize]; len(body) < 200 {
			f.Add(p.Data[2], p.Data[3], uint16(500), body, body)
		}
	}
	f.Add(byte(wire.Reset), byte(0), uint16(0), []byte{}, []byte{})
	f.Fuzz(func(t *testing.T, kind, flags byte, number uint16, first, second []byte) {
		s, victim, h := busySession(t)
		bystander := s.start("auto")
		other := s.connect(bystander, victim.To)
		key, private := s.expose(victim.To, 64)
		victim.post()

		for i, body := range [][]byte{first, second} {
			h.Type, h.Flags, h.Number = wire.Type(kind), wire.Flags(flags), uint32(number)+uint32(i)
			packet := wire.AppendChecksum(append(h.Append(nil), body...))
			s.Deliver(15*time.Microsecond, Packet{From: victim.From.Host, To: victim.To.Host, Source: victim.From.Host.Addr, Data: packet})
		}
		if !s.Run(3*peerTimeout, func() bool { return s.Now() > victim.postedAt.Add(time.Millisecond) && victim.pending == 0 }) {
			// A peer that lies can withhold an answer, as it can a message. Closing must still work.
			victim.To.Do(func() { victim.peer.Close(func(error) {}) })
			if !s.Run(2*peerTimeout, func() bool { return victim.pending == 0 }) {
				t.Fatalf("%d operations hang", victim.pending)
			}
		}
		if !bytes.Equal(private, make([]byte, 64)) {
			t.Fatal("memory changed without its key")
		}
		if op := s.call(bystander, engine.Request{Kind: engine.FetchAdd, Peer: other, Key: key}); op.Err != nil {
			t.Fatal(op.Err)
		}
	})
}

// exchange is traffic of every kind between two processes.
type exchange struct {
	From, To *Process
	// peer is To's, and pending counts its operations.
	peer     *engine.Peer
	pending  int
	post     func()
	postedAt mono.Time
}

// busySession returns an exchange that is ready to post, and a header that To's session takes.
func busySession(t testing.TB) (*testbed, *exchange, wire.Header) {
	s := newTestbed(t)
	x := &exchange{From: s.start("auto"), To: s.start("auto")}
	s.record()
	out := s.connect(x.From, x.To)
	x.peer = x.To.Root().Peers()[0]
	h, _ := wire.ParseHeader(s.sent[0].Data)
	s.Tap = nil
	x.post = func() {
		x.postedAt = s.Now()
		for _, side := range []struct {
			own, far *Process
			peer     *engine.Peer
		}{{x.From, x.To, out}, {x.To, x.From, x.peer}} {
			key, _ := s.expose(side.far, 40<<10)
			for _, kind := range []engine.Kind{engine.FetchAdd, engine.Write, engine.Read, engine.Send} {
				op := &engine.Op{Request: engine.Request{Kind: kind, Peer: side.peer, Key: key, Buf: make([]byte, 40<<10)}}
				if kind == engine.Send {
					op.Buf = op.Buf[:10]
				}
				if side.own == x.To {
					x.pending++
					op.Done = func(*engine.Op) { x.pending-- }
				}
				side.own.Do(func() { side.own.Root().Post(op) })
			}
		}
	}
	return s, x, h
}
