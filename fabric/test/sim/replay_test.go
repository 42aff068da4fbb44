package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// The acknowledgement has 32 bits, so one from 2 GiB ago reads as one from the future.
func TestAnOldAcknowledgementEndsNoSession(t *testing.T) {
	const size = 64 << 20
	s := newTestbed(t)
	s.secret = "a secret"
	a, b := s.start("udp"), s.start("udp")
	a.Host.MaxPacket, b.Host.MaxPacket = 16000, 16000
	peer := s.connect(a, b)
	key, _ := s.expose(b, size)
	s.record()
	s.call(a, engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key})
	var old Packet
	for _, p := range s.sent {
		if p.From == b.Host {
			old = p
		}
	}
	s.Tap = nil
	write := engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, size)}
	for range 1 << 31 / size {
		s.call(a, write)
	}
	s.Deliver(0, old)
	if s.Run(time.Millisecond, nil); peer.Err() != nil {
		t.Fatal(peer.Err())
	}
}
