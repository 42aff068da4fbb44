package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// Until the handshake ends the listener does not know the id that the Hello shows.
func TestAResetFromBeforeTheSessionIsRefused(t *testing.T) {
	s := newTestbed(t)
	s.secret = "a secret"
	a, b, spy := s.start("udp"), s.start("udp"), s.NewHost()
	var reset []byte
	s.Tap = func(p *Packet) bool {
		switch h, _ := wire.ParseHeader(p.Data); h.Type {
		case wire.Hello:
			h.Type = wire.Data
			s.Deliver(0, Packet{From: spy, To: b.Host, Source: spy.Addr, Data: append(h.Append(nil), make([]byte, 32)...)})
		case wire.Reset:
			reset = p.Data
		}
		return true
	}
	peer := s.connect(a, b)
	if reset == nil {
		t.Fatal("the listener sent no reset")
	}
	s.Run(time.Second, nil)
	s.Deliver(0, Packet{From: spy, To: a.Host, Source: spy.Addr, Data: reset})
	if s.Run(time.Millisecond, nil); peer.Err() != nil {
		t.Fatal(peer.Err())
	}
}
