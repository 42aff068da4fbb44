package bulk

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// cannotConnect is what any reason turns into once a new connection has failed too.
const cannotConnect = "cannot connect by TCP"

func TestUDPCarriesOnAfterAReset(t *testing.T) { carriesOn(t, outage, "was reset") }
func TestUDPCarriesOnAfterAStall(t *testing.T) { carriesOn(t, swallow, "stalled") }

func carriesOn(t *testing.T, h harm, why string) {
	inEveryWay(t, func(t *testing.T, from string, kind fabric.OpKind) {
		s, r := relayed(t, nil)
		struck := r.plan(h, s.ends[from].flow(kind), midChunk)
		s.start(s.ends[from], kind, long, 0).succeeds()
		s.await(struck)
		s.eventually("both sides say why", func() bool {
			return s.dialer.tells("udp", why, cannotConnect) && s.listener.tells("udp", why, cannotConnect)
		})
		r.mend()
		s.useTCP()
	})
}

func TestFlippedBytesAreCaught(t *testing.T) {
	inEveryWay(t, func(t *testing.T, from string, kind fabric.OpKind) {
		t.Parallel()
		for name, secret := range map[string][]byte{"plain": nil, "secret": secret} {
			// Byte 9 of a header is in its offset, which would misplace good data.
			for drop, at := range map[string]int{"tcp_bad_header": 9, "tcp_bad_chunk": 5000} {
				t.Run(name+"-"+drop, func(t *testing.T) {
					s, r := relayed(t, secret)
					receiver, flow := s.listener, s.ends[from].flow(kind)
					if flow == toDialer {
						receiver = s.dialer
					}
					struck := r.plan(flip, flow, at)
					s.start(s.ends[from], kind, long/2, 0).succeeds()
					s.await(struck)
					if drops := receiver.Stats().Drops; drops[drop] != 1 {
						t.Fatalf("the drops are %v", drops)
					}
				})
			}
		}
	})
}

// held starts a transfer, and returns once the relay holds it in the middle of a chunk.
func held(t *testing.T, from string, kind fabric.OpKind) (x *transfer, release func()) {
	var key []byte
	piece := 3000
	if from == "dialer" {
		key, piece = secret, 0
	}
	s, r := relayed(t, key)
	s.start(s.ends[from], kind, 64*kib, 0).succeeds() // The next message is pushed.
	struck := r.plan(hold, s.ends[from].flow(kind), 100*kib)
	// It is longer than the sockets' buffers, so that the sender too is in mid-chunk.
	x = s.start(s.ends[from], kind, 4*long, piece)
	s.await(struck)
	return x, r.mend
}

// staysUnused takes mem back, lets the rest of its transfer come, and checks that nothing has touched it.
func (x *transfer) staysUnused(mem []byte, release func()) {
	x.Helper()
	clear(mem)
	release()
	x.everyTransfer(midChunk, 0)
	if bytes.Count(mem, []byte{0}) != len(mem) {
		x.Fatal("memory was written after it had been given back")
	}
}

func (s *session) fails(q *fabric.Queue, kind error) {
	s.Helper()
	if err := s.outcome(q); !errors.Is(err, kind) {
		s.Fatalf("got the error %v, want %q", err, kind)
	}
}

func TestCancellingInMidChunk(t *testing.T) {
	inEveryWay(t, func(t *testing.T, from string, kind fabric.OpKind) {
		x, release := held(t, from, kind)
		x.queue.Cancel(0)
		if x.fails(x.queue, context.Canceled); kind == fabric.OpSend {
			// The receive has lost its message, and takes the next one.
			clear(x.local)
			release()
			labtest.Must(t, x.ends[from].peer.Send(x.ctx, 0, content()[:long]))
			if labtest.Must(t, x.outcome(x.receives)); !bytes.Equal(x.remote[:long], content()[:long]) {
				t.Fatal("the next message is damaged")
			}
		}
		x.staysUnused(x.local, release)
	})
}

func TestTakingTheOtherEndAwayInMidChunk(t *testing.T) {
	inEveryWay(t, func(t *testing.T, from string, kind fabric.OpKind) {
		x, release := held(t, from, kind)
		if kind != fabric.OpSend {
			labtest.Must(t, x.region.Close())
			x.staysUnused(x.remote, release)
			x.fails(x.queue, rma.ErrBadKey)
			return
		}
		// A cancelled receive loses no message.
		x.receives.Cancel(0)
		x.fails(x.receives, context.Canceled)
		x.staysUnused(x.remote, func() {
			x.remote = make([]byte, len(x.want))
			x.receives.Post(fabric.Op{Kind: fabric.OpRecv, Buf: x.remote})
			release()
			x.succeeds()
		})
	})
}

func TestPushFindsNoReceiveOrAShortOne(t *testing.T) {
	s, _ := relayed(t, nil)
	want := content()[:long]
	for _, from := range s.ends {
		for _, room := range []int{long, 100 * kib, 0} {
			// On a busy machine the receiver may give up on a push before any of it has left.
			s.eventually("chunks have left unasked", func() bool {
				s.start(from, fabric.OpSend, 64*kib, 0).succeeds() // The next message is pushed.
				sent, q := from.peer.Stats().SentTCP, from.NewQueue()
				q.Post(fabric.Op{Kind: fabric.OpSend, Peer: from.peer, Tag: 1, Buf: want})
				s.eventually("the message is offered", func() bool { return from.other.Stats().Unreceived > 0 })
				pushed := from.peer.Stats().SentTCP > sent
				if room == long {
					s.everyTransfer(midChunk, 0) // They pass the message that waits.
				}
				got := make([]byte, room)
				m, err := from.other.Recv(s.ctx, fabric.Match{Tag: 1}, got)
				if errors.Is(err, fabric.ErrTruncated) != (room < long) || m.Len != long || !bytes.Equal(got, want[:room]) {
					t.Fatalf("a receive of %d bytes got the wrong ones, or %+v, %v", room, m, err)
				}
				labtest.Must(t, s.outcome(q))
				return pushed
			})
		}
	}
}

func TestSubflowsAreResetAgainAndAgain(t *testing.T) {
	s, r := relayed(t, secret)
	for round := range 4 {
		s.useTCP()
		struck := r.plan(reset, round%2, 1+round*50*kib)
		s.everyTransfer(mib, round/2*5000)
		s.await(struck)
	}
}

// Two peers make the endpoint give its copies to goroutines, several at once.
func TestPeersShareTheCopiers(t *testing.T) {
	t.Parallel()
	n := labtest.Namespace(t, "host")
	first := onLoopback(t, n, nil)
	sessions := []*session{first, connect(t, open(t, n, fabric.Config{}), first.listener.Endpoint, address)}
	for _, s := range sessions {
		s.useTCP()
	}
	for round := range 100 {
		size := 17*kib + round*round*50
		message := first.start(first.dialer, fabric.OpSend, size, 0)
		access := sessions[1].start(sessions[1].dialer, []fabric.OpKind{fabric.OpWrite, fabric.OpRead}[round%2], size, 0)
		message.succeeds()
		access.succeeds()
	}
	for _, s := range sessions {
		if drops := s.listener.Stats().Drops; drops["tcp_bad_header"]+drops["tcp_bad_chunk"] > 0 {
			t.Errorf("the drops are %v; %s", drops, s.describe())
		}
	}
}

// When acknowledgements are lost, a sender whose buffer is small has written nothing that the receiver misses.
func TestUDPCarriesOnWhenOnlyAcknowledgementsAreLost(t *testing.T) {
	t.Parallel()
	n := labtest.Namespace(t, "host")
	labtest.Must(t, n.Sysctl("net.ipv4.tcp_wmem", "8192 8192 8192"))
	labtest.Must(t, n.SetMTU("lo", 1500))
	s := onLoopback(t, n, nil)
	s.useTCP()
	drop(t, n, "tcp sport 7000 drop")
	s.start(s.dialer, fabric.OpWrite, long, 0).succeeds()
	s.eventually("the sender says why", func() bool { return s.dialer.tells("udp", "stalled", cannotConnect) })
}
