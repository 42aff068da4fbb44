package tcp

import (
	"bytes"
	"log/slog"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// testSide is a Transport with one session, whose Conn and engine it plays.
type testSide struct {
	transport.Movable
	*testing.T
	t           *Transport
	bulk        *bulk
	told        [][]byte
	lost        int
	fill, place func(*transport.Chunk) bool
	intact      int
}

func must(t *testing.T, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

// newSide returns one that never dials, since a notice may name any port.
func newSide(t *testing.T, dialer bool) *testSide {
	sleeper, err := poller.New()
	must(t, err)
	opened, err := Open(transport.Config{
		Listen: netip.MustParseAddrPort("127.0.0.1:0"), PeerTimeout: time.Hour, Poller: sleeper, Logger: slog.New(slog.DiscardHandler),
	})
	must(t, err)
	t.Cleanup(func() {
		must(t, opened.Close())
		must(t, sleeper.Close())
	})
	s := &testSide{T: t, t: opened.(*Transport)}
	if s.bulk = s.t.Attach(s, dialer, s).(*bulk); dialer {
		s.t.maxSubflows = 0
	}
	return s
}

func (s *testSide) Info() transport.ConnInfo      { return transport.ConnInfo{} }
func (s *testSide) Fill(c *transport.Chunk) bool  { return s.fill != nil && s.fill(c) }
func (s *testSide) Place(c *transport.Chunk) bool { return s.place(c) }
func (s *testSide) Lost()                         { s.lost++ }
func (s *testSide) Tell(b []byte)                 { s.told = append(s.told, slices.Clone(b)) }

func (s *testSide) TryTell(b []byte) bool {
	s.Tell(b)
	return true
}

func (s *testSide) Placed(_ *transport.Chunk, intact bool) {
	if intact {
		s.intact++
	}
}

// socket returns one for o, and its other end.
func (s *testSide) socket(o owner) (ours *socket, theirs int) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(s.T, err)
	s.Cleanup(func() { unix.Close(pair[1]) })
	ours, err = s.t.adopt(pair[0], o)
	must(s.T, err)
	return ours, pair[1]
}

func (s *testSide) subflow(number uint32) (f *subflow, theirs int) {
	f = &subflow{bulk: s.bulk, number: number}
	ours, theirs := s.socket(f)
	f.start(ours)
	f.establish()
	return f, theirs
}

// visit makes a connection to the listener, which sends these parts of a hello.
func (s *testSide) visit(parts ...[]byte) (theirs int) {
	visitor := new(stranger)
	visitor.socket, theirs = s.socket(visitor)
	visitor.awaitSession()
	for _, part := range parts {
		_, err := unix.Write(theirs, part)
		must(s.T, err)
		s.t.look()
	}
	return theirs
}

func (s *testSide) copyAll() {
	for c := s.t.NextCopy(transport.MaxChunk); c != nil; c = s.t.NextCopy(transport.MaxChunk) {
		c.Run()
		c.Finish()
	}
}

// Transfers that wait for a subflow do not return to frames unless their receiver asks again.
func TestLosingAnUnusedSubflowIsTold(t *testing.T) {
	sender, receiver := newSide(t, false), newSide(t, true)
	f, _ := sender.subflow(1)
	f.ready(unix.EPOLLHUP)
	if len(sender.told) != 1 || !receiver.bulk.Told(sender.told[0]) || receiver.lost != 1 {
		t.Errorf("the notices %x have raised Lost %d times", sender.told, receiver.lost)
	}
}

func TestAListenerThatFailedIsTriedAgain(t *testing.T) {
	s, owner := newSide(t, false), newSide(t, false)
	must(t, owner.t.listen())
	s.t.port = owner.t.port
	s.bulk.Demand(minDemand)
	s.t.port = 0
	s.bulk.Told([]byte{noticeWant})
	if s.bulk.Demand(minDemand); len(s.told) != 1 || s.told[0][0] != noticeRetired {
		t.Fatalf("with its port taken it has told %x", s.told)
	}
	if s.bulk.Demand(listenAgainAfter); len(s.told) != 2 || s.told[1][0] != noticeOffer {
		t.Errorf("with a free port it has told %x", s.told)
	}
}

// The frames in a header can make the engine call Retry from within Place.
func TestACopyIsHandedOutOnce(t *testing.T) {
	s := newSide(t, false)
	_, theirs := s.subflow(1)
	s.copyAll()
	s.place = func(c *transport.Chunk) bool {
		s.bulk.Retry()
		c.Data = append(c.Data, make([]byte, c.Length))
		return true
	}
	b := nextHeader(guard(false), someChunk, header{})
	_, err := unix.Write(theirs, b[:])
	must(t, err)
	s.t.look()
	reading := s.t.NextCopy(transport.MaxChunk)
	reading.Run()
	reading.Finish()
	if s.t.NextCopy(transport.MaxChunk) != reading {
		t.Fatal("the chunk is not read")
	}
	_, err = unix.Write(theirs, []byte("more"))
	must(t, err)
	if s.t.look(); s.t.NextCopy(transport.MaxChunk) == reading {
		t.Error("two goroutines would read one chunk")
	}
}

// A notice arrives in another transport's Poll, when this one may not have seen the time for long.
func TestAStallCountsFromTheNotice(t *testing.T) {
	s := newSide(t, false)
	f, _ := s.subflow(1)
	s.copyAll()
	s.t.now = s.t.now.Add(-time.Minute)
	before := mono.Now()
	if s.bulk.Told(le.AppendUint64(le.AppendUint32([]byte{noticeWritten}, 1), 1000)); f.movedAt < before {
		t.Errorf("the bytes count as missing for %v already", before.Sub(f.movedAt))
	}
}

// FuzzNotices takes each notice after a byte that gives its length.
func FuzzNotices(f *testing.F) {
	offer := append([]byte{byte(offerSize + 16), noticeOffer}, make([]byte, offerSize+15)...)
	written, retired := []byte{13, noticeWritten, 1, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0}, []byte{8, noticeRetired, 1, 0, 0, 0, byte(stalled), 0, 1}
	for _, dialer := range []bool{false, true} {
		f.Add(dialer, slices.Concat([]byte{0}, written, retired, written, retired))
		f.Add(dialer, slices.Concat([]byte{1, noticeWant, 1, noticeWant}, retired[:5]))
		f.Add(dialer, slices.Concat(offer, retired, offer))
		f.Add(dialer, appendCount([]byte{countSize}, noticeRead, 1, 1<<63))
	}
	f.Fuzz(func(t *testing.T, dialer bool, stream []byte) {
		s := newSide(t, dialer)
		s.subflow(1)
		for len(stream) > 0 {
			notice := stream[1:min(1+int(stream[0]), len(stream))]
			if stream, s.told = stream[1+len(notice):], nil; !s.bulk.Told(notice) {
				break
			}
			s.bulk.Describe(new(transport.ConnInfo))
			if len(s.told) > 1+len(s.bulk.rails) || len(s.bulk.rails) > maxSessionSubflows || len(s.t.offers) > 1 || len(s.t.sockets) > 2 {
				t.Fatalf("%x has led to %d notices, %d rails and %d sockets", notice, len(s.told), len(s.bulk.rails), len(s.t.sockets))
			}
		}
		if s.bulk.Close(); len(s.t.offers)+s.t.subflows.Len()+s.t.Copies() > 0 {
			t.Fatal("something is left after Close")
		}
	})
}

// FuzzHello changes the bits of a good hello, and sends it in two parts.
func FuzzHello(f *testing.F) {
	f.Add([]byte{}, uint8(0))
	f.Add([]byte{}, uint8(20))
	f.Add([]byte{5: forChunks ^ forPackets}, uint8(7))
	f.Add([]byte{16: 2}, uint8(35))
	f.Add([]byte{helloSize - 1: 1}, uint8(1))
	f.Fuzz(func(t *testing.T, flips []byte, cut uint8) {
		s := newSide(t, false)
		s.bulk.Demand(minDemand)
		good := newHello(forChunks, s.bulk.id, 1)
		s.bulk.key.sign(good[:], nil)
		sent := good
		for i := range min(len(flips), helloSize) {
			sent[i] ^= flips[i]
		}
		theirs := s.visit(sent[:cut%helloSize], sent[cut%helloSize:])
		answer := make([]byte, answerSize)
		n, _ := unix.Read(theirs, answer)
		answered := n == answerSize && s.bulk.key.signed(answer, good[:])
		if want := bytes.Equal(sent[:], good[:]); s.bulk.Ready() != want || answered != want || !want && n > 0 || s.t.strangers.Len() > 0 {
			t.Fatalf("%x for %x: ready %v, answered with %d bytes", sent, good, s.bulk.Ready(), n)
		}
	})
}

// A reset would pass for a firewall's doing.
func TestAFullListenerSaysSo(t *testing.T) {
	s, dialer := newSide(t, false), newSide(t, true)
	s.bulk.Demand(minDemand)
	s.t.maxSubflows, s.told = 0, nil
	h := newHello(forChunks, s.bulk.id, 1)
	s.bulk.key.sign(h[:], nil)
	theirs := s.visit(h[:])
	if _, err := unix.Read(theirs, h[:]); err != unix.EAGAIN || len(s.told) != 1 {
		t.Fatalf("the connection gives %v, and the notices are %x", err, s.told)
	}
	if dialer.bulk.Told(s.told[0]); dialer.bulk.why != (reason{kind: tooMany, theirs: true}) {
		t.Errorf("the dialer has learnt that %v", dialer.bulk.why)
	}
	must(t, unix.Shutdown(theirs, unix.SHUT_RDWR))
	if s.t.look(); s.t.strangers.Len() > 0 {
		t.Error("the connection outlasts its dialer")
	}
}

func TestAFailedRailIsNotBlamedForIdleness(t *testing.T) {
	s := newSide(t, false)
	f, _ := s.subflow(1)
	s.bulk.refuse(reason{kind: cannotConnect})
	f.retire(reason{kind: idle})
	var info transport.ConnInfo
	if s.bulk.Describe(&info); info.Why != "" {
		t.Error(info.Why)
	}
}
