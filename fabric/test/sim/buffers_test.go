package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// The data of a read is not copied, so only its header and its done frame need memory.
func TestServingReadsTakesLittleOfTheBudget(t *testing.T) {
	const reads, size = 256, 2 << 10
	s := newTestbed(t)
	s.Weather.Delay = time.Millisecond
	a, b := s.start("udp"), s.start("udp")
	peer := s.connect(a, b)
	key, _ := s.expose(b, size)
	var count, most int
	for range reads {
		s.repeat(a, engine.Request{Kind: engine.Read, Peer: peer, Key: key, Buf: make([]byte, size)}, &count)
	}
	s.Run(50*time.Millisecond, func() bool {
		most = max(most, b.Network().Info().Buffered)
		return false
	})
	if t.Log(count, "reads;", most, "bytes"); count < reads || most > reads*size {
		t.Fail()
	}
}

func TestGapsThatStayOpenLeaveRoomForOthers(t *testing.T) {
	const budget = engine.MinBudget / 4 // the transport's part
	s := newTestbed(t)
	senders := []*Process{s.start("udp"), s.start("udp"), s.start("udp"), s.start("udp")}
	b, err := s.NewHost().Start(engine.Config{Listen: true, Budget: engine.MinBudget, Transport: senders[0].Config().Transport})
	if err != nil {
		t.Fatal(err)
	}
	key, _ := s.expose(b, 1<<20)
	const gap = 200_000
	s.Tap = func(p *Packet) bool {
		if p.To != b.Host || wire.Type(p.Data[2]) != wire.Data {
			return true
		}
		offset := int(wire.ParseFields((*[wire.FieldsSize]byte)(bodyOf(*p))).Offset)
		return offset > gap || offset+len(p.Data) <= gap
	}
	for _, a := range senders {
		op := &engine.Op{Request: engine.Request{Kind: engine.Write, Peer: s.connect(a, b), Key: key, Buf: make([]byte, 1<<20)}}
		a.Do(func() { a.Root().Post(op) })
	}
	s.Run(20*time.Millisecond, nil)
	if held := b.Network().Info().Buffered; held < budget/8 || held > budget*5/8 { // with what it sends
		t.Errorf("packets beyond the gaps hold %d bytes of %d", held, budget)
	}
}
