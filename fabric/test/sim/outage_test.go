package sim

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
)

func TestAnOutageShorterThanPeerTimeoutLosesNothing(t *testing.T) {
	for _, backend := range []string{"auto", "xdp", "udp"} {
		s := newTestbed(t)
		a, b := s.start(backend), s.start(backend)
		peer := s.connect(a, b)
		key, _ := s.expose(b, 8)
		// Outages begin at every phase of the keepalives, on an idle session and under an operation.
		for round := range 60 {
			s.Run(peerTimeout/4+s.UpTo(peerTimeout/4), nil)
			s.Tap = func(*Packet) bool { return false }
			s.After(peerTimeout-time.Millisecond, func() { s.Tap = nil })
			if round%2 == 0 {
				s.Run(peerTimeout*5/4, nil)
			}
			if op := s.call(a, engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key, Operand: 1}); op.Err != nil || op.Value != uint64(round) {
				t.Fatalf("%s, outage %d: fetched %d: %v", backend, round, op.Value, op.Err)
			}
		}
	}
}

// The outage ends just before PeerTimeout, and ARP takes another second to find the host.
func TestAnOutageUnderWayAndARPLoseNothing(t *testing.T) {
	for _, backend := range []string{"auto", "xdp", "udp"} {
		for _, arp := range []time.Duration{0, time.Second} {
			s := newTestbed(t)
			s.peerTimeout = 5 * time.Second
			d := newDirectStage(s, backend, backend)
			key, _ := s.expose(d.to, 32<<10)
			read := engine.Request{Kind: engine.Read, Peer: d.peer, Key: d.key, Buf: make([]byte, 8)}
			write := engine.Request{Kind: engine.Write, Peer: d.peer, Key: key, Buf: make([]byte, 32<<10)}
			for round := range 8 {
				s.Weather.Delay = s.UpTo(time.Millisecond) // for another phase of the retries
				s.Run(time.Second+s.UpTo(time.Second), nil)
				s.Tap = func(*Packet) bool { return false }
				s.After(s.peerTimeout-time.Millisecond+arp, func() { s.Tap = nil })
				if op := s.call(d.from, []engine.Request{read, write}[round%2]); op.Err != nil {
					t.Errorf("%s, ARP %v, outage %d: %v", backend, arp, round, op.Err)
					break
				}
			}
		}
	}
}

func TestAClosedPortIsNoticedAndNotOverstated(t *testing.T) {
	s := newTestbed(t)
	s.peerTimeout = 8 * time.Second
	a, b := s.start("auto"), s.start("auto")
	peer := s.connect(a, b)
	b.Kill()
	s.Run(s.peerTimeout/3, func() bool { return peer.Err() != nil })
	if err := peer.Err(); !errors.Is(err, transport.ErrPeerLost) || !strings.Contains(err.Error(), "or its firewall rejects") {
		t.Errorf("the peer's error is %v", err)
	}
}

func TestLeasesOfManyIdlePeersLapseAndComeBack(t *testing.T) {
	s := newTestbed(t)
	a, b := s.start("auto"), s.start("auto")
	key, _ := s.expose(b, 8)
	for range 1400 {
		if _, err := s.dial(b, a.Host.Addr); err != nil {
			t.Fatal(err)
		}
	}
	peer := a.Root().Peers()[0]
	if s.Run(3*netio.LeaseTerm, nil); peer.Info().Send != "udp" {
		t.Errorf("an idle session is on %+v", peer.Info())
	}
	for range 4 {
		s.call(a, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: []byte{1}})
	}
	if info := peer.Info(); info.Send != "xdp" || info.Receive != "xdp" {
		t.Errorf("after four round trips it is on %+v", info)
	}
}
