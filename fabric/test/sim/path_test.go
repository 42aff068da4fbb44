package sim

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// rateOf is the bytes a second at which a keeps so many operations on b going, over a 40 ms round trip.
func rateOf(t *testing.T, kind engine.Kind, size, window int) float64 {
	s := newTestbed(t)
	s.Weather.Delay = 20 * time.Millisecond
	a, b := s.start("udp"), s.start("udp")
	peer := s.connect(a, b)
	key, _ := s.expose(b, size)
	var count, received int
	s.repeat(b, engine.Request{Kind: engine.Recv, Buf: make([]byte, size)}, &received)
	for range window {
		s.repeat(a, engine.Request{Kind: kind, Peer: peer, Key: key, Buf: make([]byte, size)}, &count)
	}
	s.Run(time.Second, nil)
	count = 0
	s.Run(time.Second, nil)
	return float64(count * size)
}

func TestEagerMessagesFillALongPathAsLongWritesDo(t *testing.T) {
	messages, writes := rateOf(t, engine.Send, engine.MaxEager, 64), rateOf(t, engine.Write, 1<<20, 8)
	if t.Logf("%.0f and %.0f Mbit/s", messages*8e-6, writes*8e-6); messages < 0.9*writes || writes < 0.7*portCapacity/0.04 {
		t.Fail()
	}
}

func TestANewPathStartsAfresh(t *testing.T) {
	s := newTestbed(t)
	a, b := s.start("udp"), s.start("udp")
	s.connect(a, b)
	peer := b.Root().Peers()[0]
	key, _ := s.expose(a, 4<<20)
	write := engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 4<<20)}
	s.call(b, write) // opens the window wide

	const delay, mtu = 5 * time.Millisecond, 1300
	s.Weather.Delay, s.Weather.MaxPacket = delay, mtu
	a.Host.Addr = netip.AddrPortFrom(a.Host.Addr.Addr(), 9999)
	s.Run(peerTimeout/2, func() bool { return peer.Info().Remote == a.Host.Addr })
	s.Run(3*delay, nil)
	if info := peer.Info(); info.RTT < 2*delay || info.MTU > mtu+28 {
		t.Errorf("the new path starts as %+v", info)
	}
	s.record()
	b.Do(func() { b.Root().Post(&engine.Op{Request: write}) })
	s.Run(2*delay, nil)
	sent := 0
	for _, p := range s.sent {
		sent += len(p.Data)
	}
	if sent == 0 || sent > 64<<10 {
		t.Errorf("the first round trip on the new path carries %d bytes", sent)
	}
}

func TestALateAnswerToAFormerAddressChangesNoPath(t *testing.T) {
	d := newDialogue(t, "udp")
	d.record()
	d.Run(peerTimeout, nil)
	i := slices.IndexFunc(d.sent, func(p Packet) bool { return p.To == d.a.Host && optionsOf(p).Pongs[wire.Keepalive] != 0 })
	before := d.toB.Info()
	d.a.Port.arrive(netio.Arrival{Data: d.sent[i].Data, Remote: d.b.Host.Addr, Local: netip.MustParseAddr("10.9.9.9")})
	if d.Run(3*stepTime, nil); d.toB.Info().MTU != before.MTU {
		t.Errorf("the path went from %+v to %+v", before, d.toB.Info())
	}
}
