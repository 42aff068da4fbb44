package sim

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// dialogue is two processes of which a has just had a message from b.
type dialogue struct {
	*testbed
	a, b     *Process
	toA, toB *engine.Peer
}

func newDialogue(t *testing.T, name string) *dialogue {
	s := newTestbed(t)
	d := &dialogue{testbed: s, a: s.start(name), b: s.start(name)}
	d.toB = s.connect(d.a, d.b)
	d.toA = d.b.Root().Peers()[0]
	for range 4 {
		d.send(d.a, d.toB, []byte("ping"))
		d.expect(d.b, []byte("ping"))
		d.send(d.b, d.toA, []byte("pong"))
		d.expect(d.a, []byte("pong"))
	}
	return d
}

func (d *dialogue) send(from *Process, to *engine.Peer, messages ...[]byte) {
	from.Do(func() {
		for _, m := range messages {
			from.Root().Post(&engine.Op{Request: engine.Request{Kind: engine.Send, Peer: to, Buf: m}})
		}
	})
}

func (d *dialogue) expect(p *Process, want []byte) {
	d.Helper()
	op := d.call(p, engine.Request{Kind: engine.Recv, Buf: make([]byte, len(want))})
	if op.Err != nil || !bytes.Equal(op.Buf, want) {
		d.Fatalf("a message of %d bytes did not come as it was sent: %v", len(want), op.Err)
	}
}

// intercept runs until a's next packet, and keeps it from the network.
func (d *dialogue) intercept() (caught Packet) {
	d.Helper()
	d.Tap = func(p *Packet) bool {
		if p.From != d.a.Host || caught.Data != nil {
			return true
		}
		caught = *p
		return false
	}
	if !d.Run(time.Millisecond, func() bool { return caught.Data != nil }) {
		d.Fatal("nothing was sent")
	}
	d.Tap = nil
	return caught
}

func bodyOf(p Packet) []byte { return p.Data[wire.HeaderSize : len(p.Data)-wire.ChecksumSize] }

// optionsOf parses a Data packet that has a checksum.
func optionsOf(p Packet) (o wire.Options) {
	if h, _ := wire.ParseHeader(p.Data); h.Type == wire.Data && h.Flags&wire.HasOptions != 0 {
		_, _ = o.Parse(bodyOf(p)[wire.FieldsSize:])
	}
	return o
}

// setAck changes what a packet acknowledges.
func setAck(p *Packet, ack uint32) {
	binary.LittleEndian.PutUint32(bodyOf(*p)[4:], ack)
	p.Data = wire.AppendChecksum(p.Data[:len(p.Data)-wire.ChecksumSize])
}

func TestAPacketMayBeOvertakenByABatch(t *testing.T) {
	d := newDialogue(t, "auto")
	long := bytes.Repeat([]byte("0123456"), 2000)
	d.send(d.a, d.toB, []byte("short"))
	d.Deliver(30*time.Microsecond, d.intercept())
	d.send(d.a, d.toB, long)
	d.expect(d.b, []byte("short"))
	d.expect(d.b, long)
}

// The other link may have brought a later count.
func TestAPacketMayCountLessThanIsKnown(t *testing.T) {
	d := newDialogue(t, "auto")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	setAck(&p, 0)
	d.Deliver(0, p)
	d.expect(d.b, []byte("ping"))
	long := make([]byte, 8000) // moves the stream's buffer
	d.send(d.b, d.toA, long)
	d.expect(d.a, long)
}

func TestAPacketThatAcknowledgesTooMuchIsNotDelivered(t *testing.T) {
	d := newDialogue(t, "auto")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	setAck(&p, 100_000)
	d.Deliver(0, p)
	op := d.call(d.b, engine.Request{Kind: engine.Recv, Peer: d.toA, Buf: make([]byte, 4)})
	if op.Err == nil || !strings.Contains(op.Err.Error(), "never sent") {
		t.Errorf("the receive gave %v", op.Err)
	}
}

// The first copy shows the pause, and the second meets the challenge.
func TestAWriteThatWasGivenUpIsNotAppliedAfterAPause(t *testing.T) {
	d := newDialogue(t, "auto")
	key, memory := d.expose(d.b, 4)
	d.b.Pause(2 * peerTimeout)
	op := &engine.Op{Request: engine.Request{Kind: engine.Write, Peer: d.toB, Key: key, Buf: []byte("late")}}
	d.a.Do(func() { d.a.Root().Post(op) })
	p := d.intercept()
	d.Deliver(0, p)
	d.Deliver(0, p)
	d.Run(3*peerTimeout, nil)
	if op.Err == nil || !bytes.Equal(memory, make([]byte, 4)) {
		t.Errorf("the write ended with %v, and the memory holds %q", op.Err, memory)
	}
}

func TestAPacketFromElsewhereIsChallenged(t *testing.T) {
	d := newDialogue(t, "auto")
	d.a.Host.Addr = netip.AddrPortFrom(d.a.Host.Addr.Addr(), 9999)
	d.send(d.a, d.toB, []byte("ping"))
	d.Deliver(0, d.intercept())
	d.record()
	d.expect(d.b, []byte("ping"))
	if !slices.ContainsFunc(d.sent, func(p Packet) bool { return p.To == d.a.Host }) {
		t.Error("nothing went to the new address")
	}
}

// A driver follows Poll with any of the three, and the simulator's with Arm alone.
func TestAPacketSetsTheTimerOfItsAcknowledgement(t *testing.T) {
	const soon = 200 * time.Microsecond // before the sender probes
	for name, inTime := range map[string]func(*dialogue) bool{
		"Arm": func(d *dialogue) bool { return d.b.Arm() < d.Now().Add(soon) },
		"Due": func(d *dialogue) bool { return d.b.Due() < d.Now().Add(soon) },
		"Poll": func(d *dialogue) bool {
			d.record()
			for range soon / stepTime {
				d.Run(stepTime, nil)
				d.b.Poll()
				d.b.Flush()
			}
			return slices.ContainsFunc(d.sent, func(p Packet) bool { return p.From == d.b.Host })
		},
	} {
		d := newDialogue(t, "auto")
		d.b.Pause(peerTimeout) // The test is its driver from here on.
		d.b.Arm()
		d.send(d.a, d.toB, []byte("ping"))
		d.Deliver(0, d.intercept())
		d.Run(stepTime, nil)
		d.b.Poll()
		d.b.Flush()
		if !inTime(d) {
			t.Errorf("after %s the acknowledgement is late", name)
		}
	}
}

func TestAGapIsRepairedWithoutATimer(t *testing.T) {
	d := newDialogue(t, "auto")
	start := d.Now()
	d.send(d.a, d.toB, []byte("lost"))
	d.intercept()
	for range 4 {
		d.send(d.a, d.toB, []byte("next"))
		d.Run(2*stepTime, nil)
	}
	if d.expect(d.b, []byte("lost")); d.Now().Sub(start) > 60*time.Microsecond || d.toB.Info().Retransmits != 1 {
		t.Errorf("it took %v and %d repairs", d.Now().Sub(start), d.toB.Info().Retransmits)
	}
}

func TestAStrictAnswerWaitsForAFXDP(t *testing.T) {
	d := newDialogue(t, "xdp")
	d.a.Host.XDP = false
	d.a.Poll()
	d.record()
	d.send(d.a, d.toB, []byte("strict"))
	d.Run(time.Millisecond, nil)
	if slices.ContainsFunc(d.sent, func(p Packet) bool { return bytes.Contains(p.Data, []byte("strict")) }) {
		t.Error("data went through the kernel")
	}
}

func TestAnAnswerAcknowledgesBothSidesOfAGap(t *testing.T) {
	d := newDialogue(t, "auto")
	d.a.Pause(20 * time.Microsecond)
	for _, loss := range []float64{1, 0} {
		d.Weather.Loss = loss
		d.send(d.b, d.toA, []byte("pong"))
		d.Run(stepTime, nil)
	}
	d.Run(10*time.Microsecond, nil)
	d.a.Poll()
	d.record()
	d.toB.TrySend(0, 0, []byte("ping"))
	d.a.Flush()
	if ranges := optionsOf(d.sent[0]).Ranges; len(ranges) != 1 || ranges[0].Start != ranges[0].End/2 {
		t.Errorf("the answer acknowledges %v", ranges)
	}
}

func TestAnAnswerKeepsToThePathsMTU(t *testing.T) {
	for size := 1380; size < 1480; size++ {
		d := newDialogue(t, "auto")
		d.record()
		d.send(d.a, d.toB, make([]byte, size))
		d.expect(d.b, make([]byte, size))
		if n := len(d.sent[0].Data); n > d.a.Host.MaxPacket {
			t.Fatalf("a message of %d bytes went in a packet of %d", size, n)
		}
	}
}

func TestAnAnswerDoesNotHideAPause(t *testing.T) {
	d := newDialogue(t, "auto")
	key, memory := d.expose(d.a, 4)
	d.a.Pause(2 * peerTimeout)
	op := d.call(d.b, engine.Request{Kind: engine.Write, Peer: d.toA, Key: key, Buf: []byte("late")})
	d.toB.TrySend(0, 0, []byte("ping"))
	d.a.Flush()
	d.a.Poll()
	if op.Err == nil || !bytes.Equal(memory, make([]byte, 4)) {
		t.Errorf("the write ended with %v, and the memory holds %q", op.Err, memory)
	}
}
