package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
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

// Its packets claim a backlog, and none has data.
func TestAPeerThatSendsNoDataLosesItsGrant(t *testing.T) {
	d := newDialogue(t, "udp")
	key, _ := d.expose(d.b, 4<<20)
	other := d.start("udp")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	d.a.Pause(time.Hour)
	h, _ := wire.ParseHeader(p.Data)
	fields := wire.ParseFields((*[wire.FieldsSize]byte)(bodyOf(p)))
	fields.Backlog = 60000
	for i := range 100 {
		var empty [wire.DataSize]byte
		wire.PutData(&empty, wire.ToSocket, h.Session, uint64(h.Number)+uint64(i), fields)
		p.Data = wire.AppendChecksum(empty[:])
		d.Deliver(time.Duration(i)*5*time.Millisecond, p)
	}
	d.Run(time.Millisecond, nil)
	d.send(d.b, d.toA, nil) // carries the grant
	d.Run(time.Millisecond, nil)
	peer, start := d.connect(other, d.b), d.Now()
	op := d.call(other, engine.Request{Kind: engine.Write, Peer: peer, Key: key, Buf: make([]byte, 4<<20)})
	if took := d.Now().Sub(start); op.Err != nil || took > 100*time.Millisecond {
		t.Errorf("another peer's write took %v: %v", took, op.Err)
	}
}
