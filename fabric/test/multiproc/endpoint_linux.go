package multiproc

import (
	"bytes"
	"net"
	"slices"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// All is every right.
const All = rma.Read | rma.Write | rma.Atomic

// Any matches every message.
var Any = fabric.Match{Ignore: fabric.AnyTag}

// Open opens an endpoint by Config, until the test ends.
func (s *Side) Open() {
	s.Helper()
	e, err := fabric.Open(s.Config)
	s.Must(err)
	s.E, s.Q, s.open = e, e.NewQueue(), append(s.open, e)
}

// Close closes E and forgets it.
func (s *Side) Close() {
	s.Helper()
	s.Must(s.E.Close())
	s.open = slices.Delete(s.open, len(s.open)-1, len(s.open))
	s.E, s.Q = nil, nil
}

// Listen opens an endpoint that accepts peers, by default on a free port, and
// tells the other sides its address.
func (s *Side) Listen() {
	s.Helper()
	if s.Config.Listen == "" {
		s.Config.Listen = net.JoinHostPort(s.IP, "0")
	}
	s.Open()
	s.Say(Name("address", s.Index), s.E.Addr())
}

// Address waits until a side listens, and returns where.
func (s *Side) Address(side int) string {
	s.Helper()
	return Hear[string](s, Name("address", side))
}

// Accept returns the next peer. It calls Listen if no endpoint is open.
func (s *Side) Accept() *fabric.Peer {
	s.Helper()
	if s.E == nil {
		s.Listen()
	}
	p, err := s.E.Accept(s.Ctx)
	s.Must(err)
	return p
}

// Dial connects to side 0.
func (s *Side) Dial() *fabric.Peer {
	s.Helper()
	p := s.Connect(s.Address(0), nil)
	if s.Warm && s.dials.Add(1) <= maxWarmed {
		s.WarmUp(p)
	}
	return p
}

// maxWarmed spares the tests that dial a crowd.
const maxWarmed = 4

// WarmUp returns once chunks go to p, or p is on this host. It needs nothing of p's program,
// since it writes with a key that p refuses.
func (s *Side) WarmUp(p *fabric.Peer) {
	s.Helper()
	data := make([]byte, 256*KiB)
	r := s.Register(data, rma.Write)
	key := r.Key()
	s.Must(r.Close())
	for p.Stats().SentTCP == 0 && p.Path().Bulk != "shm" {
		s.Refused(p.Write(s.Ctx, key, 0, data), rma.ErrBadKey)
	}
}

// Connect connects to addr. It calls Open if no endpoint is open.
func (s *Side) Connect(addr string, hello []byte) *fabric.Peer {
	s.Helper()
	if s.E == nil {
		s.Open()
	}
	p, err := s.E.Connect(s.Ctx, addr, hello)
	s.Must(err)
	return p
}

// Register registers mem.
func (s *Side) Register(mem []byte, a rma.Access) *rma.Region {
	s.Helper()
	r, err := s.E.Register(mem, a)
	s.Must(err)
	return r
}

// Share registers mem, and says its key under a name.
func (s *Side) Share(name string, mem []byte, a rma.Access) *rma.Region {
	s.Helper()
	r := s.Register(mem, a)
	s.Say(name, r.Key())
	return r
}

// Key returns the key that a side has shared.
func (s *Side) Key(name string) rma.Key {
	s.Helper()
	return Hear[rma.Key](s, name)
}

// Send sends a message.
func (s *Side) Send(p *fabric.Peer, tag uint64, data []byte) {
	s.Helper()
	s.Must(p.Send(s.Ctx, tag, data))
}

// Expect receives a message, which must be want.
func (s *Side) Expect(m fabric.Match, want []byte) fabric.Message {
	s.Helper()
	buf := make([]byte, len(want))
	msg, err := s.E.Recv(s.Ctx, m, buf)
	s.Must(err)
	s.Same("the message", buf[:msg.Len], want)
	return msg
}

// FetchAdd adds to a peer's word, and returns what it held.
func (s *Side) FetchAdd(p *fabric.Peer, k rma.Key, off int64, delta uint64) uint64 {
	s.Helper()
	old, err := p.FetchAdd(s.Ctx, k, off, delta)
	s.Must(err)
	return old
}

// Take waits for n completions on Q.
func (s *Side) Take(n int) []fabric.Completion {
	s.Helper()
	done := make([]fabric.Completion, n)
	for got := 0; got < n; {
		more, err := s.Q.Wait(s.Ctx, done[got:])
		if err != nil {
			s.Fatalf("after %d of %d completions: %v", got, n, err)
		}
		got += more
	}
	return done
}

// Succeed is Take for operations that must not fail.
func (s *Side) Succeed(n int) []fabric.Completion {
	s.Helper()
	done := s.Take(n)
	for _, c := range done {
		s.Must(c.Err)
	}
	return done
}

// Do posts the operations as one batch, and waits until all have succeeded.
func (s *Side) Do(ops ...fabric.Op) []fabric.Completion {
	s.Helper()
	s.Q.Post(ops...)
	return s.Succeed(len(ops))
}

// NothingCompletes checks that, for a while, Q gives no completion.
func (s *Side) NothingCompletes(why string) {
	s.Helper()
	s.Linger()
	var c [1]fabric.Completion
	if n, _ := s.Q.Poll(c[:]); n > 0 {
		s.Fatalf("%s, yet there is the completion %+v", why, c[0])
	}
}

// Ended waits for the peer's Done, and returns its Err.
func (s *Side) Ended(p *fabric.Peer) error {
	s.Helper()
	s.Eventually("the peer has ended", func() bool { return isClosed(p.Done()) })
	return p.Err()
}

const pingTag, pongTag = 1 << 62, 1<<62 + 1

var ping = []byte("ping")

// Ping makes one round trip with a side that runs Echo.
func (s *Side) Ping(p *fabric.Peer) {
	var pong [4]byte
	err := p.Send(s.Ctx, pingTag, ping)
	if err == nil {
		_, err = s.E.Recv(s.Ctx, fabric.Match{From: p, Tag: pongTag}, pong[:])
	}
	// Benchmarks time this, and Helper is slow.
	if err != nil || !bytes.Equal(pong[:], ping) {
		s.Helper()
		s.Must(err)
		s.Same("the pong", pong[:], ping)
	}
}

// Echo answers every Ping, in the background, until the endpoint is closed.
func (s *Side) Echo() {
	e := s.E
	go func() {
		buf := make([]byte, 4)
		for {
			msg, err := e.Recv(s.Ctx, fabric.Match{Tag: pingTag}, buf)
			if err != nil {
				return
			}
			_ = msg.From.Send(s.Ctx, pongTag, buf) // the pinger notices a failure
		}
	}()
}
