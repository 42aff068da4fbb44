package sim

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

// dialogue is two processes of which a has just had a message from b. It owes
// the acknowledgement, so its next packet is plain.
type dialogue struct {
	*stage
	a, b     *Process
	toA, toB *engine.Peer
}

func newDialogue(t *testing.T, name string) *dialogue {
	s := newStage(t)
	d := &dialogue{stage: s, a: s.start(name), b: s.start(name)}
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

// intercept runs until a's next packet, which must be plain, and keeps it from the network.
func (d *dialogue) intercept() (caught Packet) {
	d.Helper()
	d.Tap = func(p *Packet) bool {
		if p.From != d.a.Host || caught.Data != nil {
			return true
		}
		caught = *p
		return false
	}
	if !d.Run(time.Millisecond, func() bool { return caught.Data != nil }) || !isPlain(caught) {
		d.Fatalf("the packet %x is not plain", caught.Data)
	}
	d.Tap = nil
	return caught
}

func bodyOf(p Packet) []byte { return p.Data[wire.HeaderSize : len(p.Data)-wire.ChecksumSize] }

func isPlain(p Packet) bool {
	h, _ := wire.ParseHeader(p.Data)
	return wire.IsPlain(bodyOf(p), h.Lane())
}

func TestAPlainPacketMayBeOvertakenByATrain(t *testing.T) {
	d := newDialogue(t, "auto")
	long := bytes.Repeat([]byte("0123456"), 2000)
	d.send(d.a, d.toB, []byte("short"))
	d.Deliver(30*time.Microsecond, d.intercept())
	d.send(d.a, d.toB, long)
	d.expect(d.b, []byte("short"))
	d.expect(d.b, long)
}

// The other lane may have brought a later count.
func TestAPlainPacketMayCountLessThanIsKnown(t *testing.T) {
	d := newDialogue(t, "auto")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	binary.LittleEndian.PutUint64(bodyOf(p), 0)
	p.Data = wire.AppendChecksum(p.Data[:len(p.Data)-wire.ChecksumSize])
	d.Deliver(0, p)
	d.expect(d.b, []byte("ping"))
	long := make([]byte, 8000) // moves the stream's buffer
	d.send(d.b, d.toA, long)
	d.expect(d.a, long)
}

func TestAPlainPacketThatAcknowledgesTooMuchIsNotDelivered(t *testing.T) {
	for field, offset := range map[string]int{"stream bytes": 0, "packets": 12} {
		d := newDialogue(t, "auto")
		d.send(d.a, d.toB, []byte("ping"))
		p := d.intercept()
		binary.LittleEndian.PutUint32(bodyOf(p)[offset:], 100_000)
		p.Data = wire.AppendChecksum(p.Data[:len(p.Data)-wire.ChecksumSize])
		d.Deliver(0, p)
		op := d.call(d.b, engine.Request{Kind: engine.Recv, Peer: d.toA, Buf: make([]byte, 4)})
		if op.Err == nil || !strings.Contains(op.Err.Error(), "never sent") {
			t.Errorf("with too many %s the receive gave %v", field, op.Err)
		}
	}
}

// The first copy shows the pause, and the second meets the challenge.
func TestAPlainWriteThatWasGivenUpIsNotAppliedAfterAPause(t *testing.T) {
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

func TestAPlainPacketFromElsewhereIsChallenged(t *testing.T) {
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
func TestAPlainPacketSetsTheTimerOfItsAcknowledgement(t *testing.T) {
	const soon = 200 * time.Microsecond // before the sender probes
	for name, inTime := range map[string]func(*dialogue) bool{
		"Arm": func(d *dialogue) bool { return d.b.Arm() < d.Now().Add(soon) },
		"Due": func(d *dialogue) bool { return d.b.Due() < d.Now().Add(soon) },
		"Poll": func(d *dialogue) bool {
			d.record()
			for range soon / stepTime {
				d.Run(stepTime, nil)
				d.b.Poll()
				d.b.Transmit()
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
		d.b.Transmit()
		if !inTime(d) {
			t.Errorf("after %s the acknowledgement is late", name)
		}
	}
}

// An acknowledgement of only the last of four packets shows that the first is lost.
func TestAHeldAcknowledgementStartsARepair(t *testing.T) {
	d := newDialogue(t, "auto")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	d.a.Pause(peerTimeout)
	d.record()
	for range 4 {
		d.send(d.b, d.toA, []byte("pong"))
		d.Run(stepTime, nil)
	}
	h, _ := wire.ParseHeader(p.Data)
	last, _ := wire.ParseHeader(d.sent[3].Data)
	plain := wire.Plain(bodyOf(p))
	wire.PutPlain((*[wire.PlainSize]byte)(p.Data), h, plain.Received(), uint64(last.Number), 1, 0, plain.Offset())
	p.Data = wire.AppendChecksum(p.Data[:len(p.Data)-wire.ChecksumSize])
	d.Deliver(0, p)
	d.record()
	d.Run(3*stepTime, nil)
	if len(d.sent) == 0 {
		t.Error("the repair waits for a timer")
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

func TestAnAnswerAcknowledgesBothLanes(t *testing.T) {
	d := newDialogue(t, "auto")
	long := make([]byte, 8000)
	d.send(d.b, d.toA, long)
	d.expect(d.a, long)
	d.record()
	d.send(d.a, d.toB, []byte("ping"))
	d.expect(d.b, []byte("ping"))
	var body wire.Body
	if err := body.Parse(bodyOf(d.sent[0])); err != nil || body.Acks[wire.FastLane] == nil || body.Acks[wire.KernelLane] == nil {
		t.Errorf("the answer acknowledges %x: %v", body.Acks, err)
	}
}

// An answer that named only the latest run would have the one before it taken for lost.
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
	d.a.Transmit()
	var body wire.Body
	if err := body.Parse(bodyOf(d.sent[0])); err != nil || body.Acks[wire.FastLane].Runs() != 2 {
		t.Errorf("the answer acknowledges %x: %v", body.Acks, err)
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
	d.a.Transmit()
	d.a.Poll()
	if op.Err == nil || !bytes.Equal(memory, make([]byte, 4)) {
		t.Errorf("the write ended with %v, and the memory holds %q", op.Err, memory)
	}
}

// The first of a batch acknowledges a packet that was never sent, and the second must not cover that up.
func TestAHeldAcknowledgementIsNotReplacedByTheNext(t *testing.T) {
	d := newDialogue(t, "auto")
	d.send(d.a, d.toB, []byte("ping"))
	p := d.intercept()
	h, _ := wire.ParseHeader(p.Data)
	plain := wire.Plain(bytes.Clone(bodyOf(p)))
	ack := plain.Ack()
	for i, ahead := range []uint64{1000, 0} {
		wire.PutPlain((*[wire.PlainSize]byte)(p.Data), h, plain.Received(), uint64(wire.Ack(ack[:]).Largest())+ahead, 1, 0,
			plain.Offset()+uint64(i*len(plain.Data())))
		p.Data = wire.AppendChecksum(p.Data[:len(p.Data)-wire.ChecksumSize])
		d.Deliver(0, p)
		h.Number++
	}
	d.a.Pause(peerTimeout)
	if d.Run(10*stepTime, nil); !strings.Contains(fmt.Sprint(d.toA.Err()), "acknowledged a packet") {
		t.Errorf("the peer's error is %v", d.toA.Err())
	}
}
