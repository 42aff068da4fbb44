package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// Reads keep the stream from ever being empty, and messages to a stopped peer take the budget.
func TestAMessagePassesReadsWhenTheBudgetIsSpent(t *testing.T) {
	s := newTestbed(t)
	a, stopped, host := s.start("udp"), s.start("udp"), s.NewHost()
	b, err := host.Start(engine.Config{Listen: true, Budget: engine.MinBudget, Transport: a.Config().Transport})
	if err != nil {
		t.Fatal(err)
	}
	peer := s.connect(a, b)
	s.connect(stopped, b)
	stopped.Pause(time.Hour)
	for range 64 {
		b.Do(func() {
			b.Root().Post(&engine.Op{Request: engine.Request{Kind: engine.Send, Peer: b.Root().Peers()[1], Buf: make([]byte, engine.MaxEager)}})
		})
	}
	key, _ := s.expose(b, 4<<20)
	count := 0
	for range 8 {
		s.repeat(a, engine.Request{Kind: engine.Read, Peer: peer, Key: key, Buf: make([]byte, 4<<20)}, &count)
	}
	s.Run(time.Millisecond, nil)
	count = 0
	op := &engine.Op{Request: engine.Request{Kind: engine.Send, Peer: b.Root().Peers()[0], Buf: make([]byte, 4<<10)}}
	done := false
	op.Done = func(*engine.Op) { done = true }
	b.Do(func() { b.Root().Post(op) })
	s.Run(peerTimeout/2, func() bool { return done || count > 50 })
	if count > 1 {
		t.Errorf("%d reads of 4 MiB passed the message", count)
	}
}
