package sim

import (
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// If each session probed as it would alone, a stall would feed itself.
func TestStalledPeerOfManySessionsIsNotBuriedInProbes(t *testing.T) {
	const sessions, stall, packetsEach = 500, 100 * time.Millisecond, 6 + 1 // the probes, and a keepalive for the lease
	s := newTestbed(t)
	client, server := s.start("auto"), s.start("auto")
	key, _ := s.expose(server, 8)
	var peers []*engine.Peer
	for range sessions {
		peers = append(peers, s.connect(client, server))
	}
	server.Pause(stall)
	s.record()
	answered := map[*engine.Peer]bool{}
	for _, peer := range peers {
		op := &engine.Op{Request: engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key}}
		op.Done = func(*engine.Op) { answered[peer] = op.Err == nil }
		client.Do(func() { client.Root().Post(op) })
	}
	s.Run(stall-time.Millisecond, nil)
	if t.Log(len(s.sent), "packets"); len(s.sent) > sessions*packetsEach {
		t.Errorf("%d sessions sent %d packets in a stall of %v", sessions, len(s.sent), stall)
	}
	s.Run(stall, nil)
	for _, peer := range peers {
		if !answered[peer] {
			t.Fatal("an operation has not succeeded")
		}
	}
}

// fanIn connects so many sessions of four clients to a server that keeps one receive posted.
type fanIn struct {
	*testbed
	server   *Process
	clients  []*Process
	peers    [][]*engine.Peer // of each client
	received int
}

func newFanIn(t *testing.T, sessions int) *fanIn {
	f := &fanIn{testbed: newTestbed(t)}
	f.server = f.start("udp")
	for range 4 {
		client := f.start("udp")
		var peers []*engine.Peer
		for range sessions / 4 {
			peer, err := f.dial(client, f.server.Host.Addr)
			if err != nil {
				t.Fatal(err)
			}
			peers = append(peers, peer)
		}
		f.clients, f.peers = append(f.clients, client), append(f.peers, peers)
	}
	f.Run(peerTimeout, nil)
	f.repeat(f.server, engine.Request{Kind: engine.Recv, Buf: make([]byte, engine.MaxEager)}, &f.received)
	return f
}

func (f *fanIn) send(messages int) {
	data := make([]byte, engine.MaxEager)
	for i, client := range f.clients {
		client.Do(func() {
			for _, peer := range slices.Repeat(f.peers[i], messages) {
				client.Root().Post(&engine.Op{Request: engine.Request{Kind: engine.Send, Peer: peer, Buf: data}})
			}
		})
	}
}

// Together the senders have twenty times what the receiver's socket holds.
func TestGrantsKeepAReceiverFromOverflowing(t *testing.T) {
	const sessions, messages = 600, 4
	for _, pause := range []time.Duration{0, peerTimeout * 4 / 10} {
		f := newFanIn(t, sessions)
		f.After(200*time.Microsecond, func() { f.server.Pause(pause) })
		f.send(messages)
		done := f.Run(pause+peerTimeout/4, func() bool { return f.received == sessions*messages })
		if dropped, peers := f.server.Port.Overflows(), len(f.server.Root().Peers()); !done || dropped > 0 || peers != sessions {
			t.Errorf("with a pause of %v: %d messages came, %d packets were dropped, and %d peers are left", pause, f.received, dropped, peers)
		}
	}
}

func TestAStoppedSenderDoesNotKeepTheBudget(t *testing.T) {
	const sessions, messages = 200, 16
	f := newFanIn(t, sessions)
	f.send(messages)
	f.Run(100*time.Microsecond, nil)
	f.clients[0].Pause(time.Hour)
	if !f.Run(peerTimeout/2, func() bool { return f.received >= sessions*messages*3/4 }) {
		t.Errorf("the other senders got %d messages through", f.received)
	}
}

func TestIdlePeersCostTheSameHoweverMany(t *testing.T) {
	const sessions, most = 1600, 2 * 7000 // pings and answers; at the pace of a lone peer it would be 58,000
	f := newFanIn(t, sessions)
	f.record()
	if f.Run(time.Second, nil); len(f.sent) > most || len(f.server.Root().Peers()) != sessions {
		t.Errorf("%d peers sent %d packets in a second", len(f.server.Root().Peers()), len(f.sent))
	}
}

// Every packet follows a gap, so none can be delivered and all ask to be kept.
func TestAPeerThatIgnoresItsGrantsStaysWithinTheBudget(t *testing.T) {
	s := newTestbed(t)
	a, host := s.start("udp"), s.NewHost()
	b, err := host.Start(engine.Config{Listen: true, Budget: engine.MinBudget, Transport: a.Config().Transport})
	if err != nil {
		t.Fatal(err)
	}
	s.record()
	s.connect(a, b)
	h, _ := wire.ParseHeader(s.sent[0].Data)
	packet := make([]byte, 1400)
	for i := range uint64(4000) {
		wire.PutData((*[wire.DataSize]byte)(packet), wire.ToSocket, h.Session, 1000+i, wire.Fields{Offset: uint32(5000 + 1400*i), Backlog: 1<<16 - 1})
		s.Deliver(time.Duration(i)*stepTime, Packet{From: a.Host, To: host, Source: a.Host.Addr, Data: wire.AppendChecksum(packet)})
	}
	s.Run(10*time.Millisecond, nil)
	if info := b.Network().Info(); info.Buffered > engine.MinBudget/12 || info.Buffered < engine.MinBudget/20 || info.Drops["no_room"] == 0 {
		t.Errorf("it holds %d bytes, and has dropped %v", info.Buffered, info.Drops)
	}
}

// One of many sessions lets its lease lapse when idle, which it is not while it owes a repair.
func TestARepairAfterALongWaitStillHasItsLease(t *testing.T) {
	s := newTestbed(t)
	s.peerTimeout = 5 * time.Second
	client, server := s.start("xdp"), s.start("xdp")
	var peer *engine.Peer
	for range 100 {
		peer = s.connect(client, server)
	}
	server.Pause(2 * time.Second)
	client.Host.DropFrames = true
	s.call(client, engine.Request{Kind: engine.Send, Peer: peer, Buf: []byte{1}})
	s.Run(1900*time.Millisecond, nil)
	client.Host.DropFrames = false
	if op := s.call(server, engine.Request{Kind: engine.Recv, Buf: []byte{0}}); op.Err != nil {
		t.Fatal(op.Err)
	}
}
