package sim

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// shared returns a copy of data, in memory that p's XDP program can serve if there is any.
func shared(p *Process, data []byte) []byte {
	memory := make([]byte, len(data))
	if len(data) > 0 {
		if m, _, _ := p.Network().(transport.Allocator).Alloc(len(data), region.Read); m != nil {
			memory = m
		}
	}
	copy(memory, data)
	return memory
}

// directStage is two processes, of which the target has a page that its program serves.
type directStage struct {
	*testbed
	from, to *Process
	peer     *engine.Peer
	region   *region.Region
	key      region.Key
}

func newDirectStage(s *testbed, from, to string) *directStage {
	d := &directStage{testbed: s, from: s.start(from), to: s.start(to)}
	d.peer = s.connect(d.from, d.to)
	const all = region.Read | region.Write | region.Atomic
	var err error
	if d.region, err = d.to.Register(shared(d.to, make([]byte, 4096)), all, nil); err != nil {
		s.Fatal(err)
	}
	d.key = region.NewKey(d.region.Ref, 4096, all)
	return d
}

func (d *directStage) addition() engine.Request {
	return engine.Request{Kind: engine.FetchAdd, Peer: d.peer, Key: d.key, Operand: 1}
}

func (d *directStage) add(want uint64) {
	d.Helper()
	if op := d.call(d.from, d.addition()); op.Err != nil || op.Value != want {
		d.Fatalf("fetched %d, want %d: %v", op.Value, want, op.Err)
	}
}

func (d *directStage) counter() uint64 { return binary.LittleEndian.Uint64(d.region.Bytes) }
func (d *directStage) direct() uint64  { return d.from.Network().Info().Direct }

// hold keeps back every direct request for the XDP program, for the test to deliver.
func (d *directStage) hold(held *[]Packet) {
	d.Tap = func(p *Packet) bool {
		direct := wire.Type(p.Data[2]) == wire.DirectRequest && wire.Flags(p.Data[3])&wire.ToSocket == 0
		if direct {
			*held = append(*held, *p)
		}
		return !direct
	}
}

func TestWhatGoesDirect(t *testing.T) {
	for _, c := range []struct {
		name, from, to, secret string
		size                   int
		registered             bool
		want                   uint64
	}{
		{name: "longest", from: "auto", to: "xdp", size: wire.MaxDirectRead, want: 1},
		{name: "longer", from: "auto", to: "auto", size: wire.MaxDirectRead + 1},
		{name: "registered", from: "auto", to: "auto", size: 8, registered: true},
		{name: "secret", from: "auto", to: "auto", secret: "a secret", size: 8},
		{name: "from the kernel", from: "udp", to: "auto", size: 8},
		{name: "to the kernel", from: "auto", to: "udp", size: 8},
	} {
		s := newTestbed(t)
		s.secret = c.secret
		d := newDirectStage(s, c.from, c.to)
		memory := d.region.Bytes
		if c.registered {
			d.key, memory = s.expose(d.to, 4096)
		}
		fill(memory, 7)
		s.record()
		op := s.call(d.from, engine.Request{Kind: engine.Read, Peer: d.peer, Key: d.key, Offset: 3, Buf: make([]byte, c.size)})
		tried := wire.Type(s.sent[0].Data[2]) == wire.DirectRequest
		if op.Err != nil || string(op.Buf) != string(memory[3:][:c.size]) || d.direct() != c.want || tried != (c.want > 0) {
			t.Errorf("%s: %v; tried %v, and %d were direct", c.name, op.Err, tried, d.direct())
		}
	}
}

func TestAStoppedTargetIsServedWhileItsLeaseRuns(t *testing.T) {
	d := newDirectStage(newTestbed(t), "auto", "auto")
	d.Run(3*peerTimeout, nil)
	d.to.Pause(time.Hour)
	stopped, count := d.Now(), uint64(0)
	for ; d.Now().Sub(stopped) < netio.LeaseTerm-netio.RenewEvery-time.Millisecond; count++ {
		d.add(count)
		d.Run(time.Millisecond, nil)
	}
	op := d.call(d.from, d.addition())
	for op.Err == nil {
		if d.Now().Sub(stopped) > netio.LeaseTerm+time.Millisecond {
			t.Fatal("it is served past its lease")
		}
		op = d.call(d.from, d.addition())
	}
	if took := d.Now().Sub(stopped); !errors.Is(op.Err, transport.ErrPeerLost) || took > peerTimeout*4/3 {
		t.Fatalf("after %v: %v", took, op.Err)
	}
}

func TestTheProgramStopsServing(t *testing.T) {
	for name, stop := range map[string]func(*directStage){
		"never":       func(*directStage) {},
		"region":      func(d *directStage) { d.to.Deregister(d.region, func() {}) },
		"peer closed": func(d *directStage) { d.to.Do(func() { d.to.Root().Peers()[0].Close(func(error) {}) }) },
		"peer dead":   func(d *directStage) { d.from.Kill(); d.Run(peerTimeout, nil) },
		"stopped":     func(d *directStage) { d.to.Pause(time.Hour); d.Run(peerTimeout, nil) },
	} {
		d := newDirectStage(newTestbed(t), "auto", "auto")
		var held []Packet
		d.hold(&held)
		d.from.Do(func() { d.from.Root().Post(&engine.Op{Request: d.addition(), Done: func(*engine.Op) {}}) })
		d.Run(time.Second, func() bool { return len(held) > 0 })
		// Only the held request may arrive.
		d.Tap = func(p *Packet) bool {
			return p.From != d.from.Host || name == "peer closed" && wire.Type(p.Data[2]) == wire.Data
		}
		stop(d)
		d.Run(200*time.Microsecond, nil)
		d.to.Pause(time.Hour)
		d.Deliver(0, held[0])
		d.Run(time.Millisecond, nil)
		if served := d.counter() != 0; served != (name == "never") {
			t.Errorf("%s: served is %v", name, served)
		}
	}
}

func TestDirectAtomicsTakeEffectOnce(t *testing.T) {
	d := newDirectStage(newTestbed(t), "auto", "auto")
	d.Weather = Weather{Loss: 0.2, Duplicate: 0.3, Echo: 0.1, Corrupt: 0.02, Reorder: 0.3, Delay: 5 * time.Microsecond, Jitter: time.Millisecond}
	d.to.Host.Unclaimed = 0.4
	const count = 3000
	for i := range uint64(count) {
		d.add(i)
	}
	d.Run(2*time.Second, nil)
	if d.counter() != count || d.direct() < count/10 || d.direct() == count {
		t.Errorf("the counter is at %d of %d, and %d were direct", d.counter(), count, d.direct())
	}
}

func TestALateRequestDoesNotFollowItsCancel(t *testing.T) {
	d := newDirectStage(newTestbed(t), "auto", "auto")
	var held []Packet
	d.hold(&held)
	op := &engine.Op{Request: d.addition(), Done: func(*engine.Op) {}}
	d.from.Do(func() { d.from.Root().Post(op) })
	d.Run(time.Second, func() bool { return len(held) > 0 })
	d.from.Do(func() { d.from.Cancel(op, context.Canceled) })
	d.call(d.from, engine.Request{Kind: engine.Write, Peer: d.peer, Key: d.key, Buf: []byte{42}})
	d.Deliver(0, held[0])
	d.Run(10*time.Millisecond, nil)
	if !op.InDoubt || d.counter() != 42 {
		t.Errorf("in doubt is %v, and the counter is at %d", op.InDoubt, d.counter())
	}
}

func TestAnAtomicIsReportedThoughItsRegionHasClosedSince(t *testing.T) {
	d := newDirectStage(newTestbed(t), "auto", "auto")
	d.to.Host.DropAnswers = true
	d.After(100*time.Microsecond, func() { d.to.Deregister(d.region, func() {}) })
	d.add(0)
	if op := d.call(d.from, d.addition()); !errors.Is(op.Err, region.ErrBadKey) || op.InDoubt || d.counter() != 1 {
		t.Errorf("%v, and the counter is at %d", op.Err, d.counter())
	}
}

func TestADeviceThatLosesAnswersIsLeftAndTriedAgain(t *testing.T) {
	d := newDirectStage(newTestbed(t), "auto", "auto")
	d.to.Host.DropAnswers = true
	start, count := d.Now(), uint64(0)
	for ; count < 1000; count++ {
		d.add(count)
	}
	if took, why := d.Now().Sub(start), d.peer.Info().Why; took > 25*time.Millisecond || !strings.Contains(why, "XDP_TX") {
		t.Errorf("they took %v, because %q", took, why)
	}
	d.to.Host.DropAnswers = false
	d.Run(peerTimeout, nil)
	if d.add(count); d.direct() != 1 || d.peer.Info().Why != "" {
		t.Errorf("%d were direct, because %q", d.direct(), d.peer.Info().Why)
	}
}
