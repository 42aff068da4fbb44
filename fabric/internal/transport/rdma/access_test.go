package rdma

import (
	"bytes"
	"context"
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const everyRight = region.Read | region.Write | region.Atomic

func TestAccessesAreSplitAndShareOneKey(t *testing.T) {
	for seed := range uint64(12) {
		splitAndShare(t, seed)
	}
}

func splitAndShare(t *testing.T, seed uint64) {
	a, b, ab, _ := pair(t, seed)
	r := b.share(2000, everyRight)
	data, back := bytes.Repeat([]byte("0123456"), 150), make([]byte, 1050)
	for _, c := range []struct {
		op   transport.RMA
		want uint64
	}{
		{op: transport.RMA{Verb: transport.Write, Offset: 11, Buf: data}},
		{op: transport.RMA{Verb: transport.Read, Offset: 11, Buf: back}},
		{op: transport.RMA{Verb: transport.FetchAdd, Operand: 5}},
		{transport.RMA{Verb: transport.CompareSwap, Expect: 5, Operand: 9}, 5},
		{transport.RMA{Verb: transport.FetchAdd}, 9},
		{op: transport.RMA{Verb: transport.Write, Offset: 2000}},
	} {
		c.op.Ref = r.Ref
		if op := a.do(ab, c.op); op.Err != nil || op.Result != c.want {
			t.Fatalf("%+v", op)
		}
	}
	if !bytes.Equal(r.Bytes[11:1061], data) || !bytes.Equal(back, data) || b.links[0].granted != 1 {
		t.Fatalf("wrong bytes, or %d grants", b.links[0].granted)
	}
}

func TestAMistakeFailsOneOperation(t *testing.T) {
	a, b, ab, _ := pair(t, 1)
	r, readOnly, empty := b.share(64, everyRight), b.share(64, region.Read), b.share(0, everyRight)
	wrong := r.Ref
	wrong.Token[3]++
	for _, c := range []struct {
		op   transport.RMA
		want error
	}{
		{transport.RMA{Verb: transport.Write, Ref: wrong}, region.ErrBadKey},
		{transport.RMA{Verb: transport.FetchAdd, Ref: readOnly.Ref}, region.ErrDenied},
		{transport.RMA{Verb: transport.Read, Ref: r.Ref, Offset: 1, Buf: make([]byte, 64)}, region.ErrRange},
		{transport.RMA{Verb: transport.Read, Ref: r.Ref, Offset: math.MaxUint64, Buf: make([]byte, 2)}, region.ErrRange},
		{transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref, Offset: 4}, region.ErrRange},
		{transport.RMA{Verb: transport.FetchAdd, Ref: empty.Ref}, region.ErrRange},
		{transport.RMA{Verb: transport.Write, Ref: r.Ref, Buf: []byte(errUnpinnable.Error())}, errUnpinnable},
		{transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref}, nil},
	} {
		if op := a.do(ab, c.op); !errors.Is(op.Err, c.want) || op.InDoubt {
			t.Errorf("%+v, want %v", op, c.want)
		}
	}
	b.failGrant = errors.New("no\nkeys")
	wantError(t, a.do(ab, transport.RMA{Verb: transport.FetchAdd, Ref: b.share(8, everyRight).Ref}).Err, transport.ErrLimit, `no\nkeys`)
}

// longWrite returns a write that is partly placed.
func longWrite(a *node, ab *peer, r *region.Region) *transport.RMA {
	op := &transport.RMA{Verb: transport.Write, Ref: r.Ref, Buf: bytes.Repeat([]byte{1}, len(r.Bytes))}
	ab.Post(op)
	a.net.until("begun", func() bool { return slices.Contains(r.Bytes, 1) })
	return op
}

func TestDeregisterRecallsTheKey(t *testing.T) {
	a, b, ab, _ := pair(t, 1)
	r := b.share(10000, everyRight)
	op := longWrite(a, ab, r)
	if b.withdraw(r) {
		t.Fatal("released under a transfer")
	}
	a.net.until("released", func() bool { return len(b.released) == 1 })
	a.await(ab, op)
	if !errors.Is(op.Err, region.ErrBadKey) || !op.InDoubt || b.pinned > 0 {
		t.Fatalf("%v, in doubt: %v", op.Err, op.InDoubt)
	}
	wantError(t, a.do(ab, transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref}).Err, region.ErrBadKey, "")
}

func TestAHolderThatKeepsTheKeyIsCutOff(t *testing.T) {
	a, b, ab, ba := pair(t, 1)
	r := b.share(8, everyRight)
	a.do(ab, transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref})
	ab.Conn.(*conn).keys[r.Ref].transfers++ // one that never ends
	b.withdraw(r)
	a.net.until("released", func() bool { return len(b.released) == 1 })
	wantError(t, ba.why, transport.ErrPeerLost, "give back")
}

func TestAKeyUsedOnceIsBackBeforeTheNextMessage(t *testing.T) {
	a, b, ab, ba := pair(t, 1)
	r := b.share(transport.MaxFrame+1, everyRight)
	a.do(ab, transport.RMA{Verb: transport.Read, Ref: r.Ref, Buf: make([]byte, len(r.Bytes)), Once: true})
	ab.Send([]byte("done"), nil)
	a.net.until("the message", func() bool { return len(ba.messages) == 1 })
	a.stopped = true
	b.withdraw(r)
	if a.net.step(); len(b.released) != 1 {
		t.Fatal("the owner has to wait for the peer")
	}
}

func TestPostTakesWhatThePeersDeviceServes(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(nil), n.open(nil)
	b.e.limits.Offloaded = region.Read | region.Write
	ab, ba := a.dial(b).Conn.(*conn), b.accepted[0].Conn.(*conn)
	takes := func(c *conn, op transport.RMA) bool { return c.Post(&op) }
	if takes(ab, transport.RMA{Verb: transport.FetchAdd}) || takes(ab, transport.RMA{Verb: transport.Read, Buf: []byte{0}, Once: true}) {
		t.Error("an atomic that the peer's process serves, or a short message, was taken")
	}
	if !takes(ba, transport.RMA{Verb: transport.FetchAdd}) || !takes(ab, transport.RMA{Verb: transport.Write}) {
		t.Error("an access that the peer's device serves was not taken")
	}
}

func TestRegisterPinsNothing(t *testing.T) {
	d := newNetwork(t, 1).open(nil)
	if err := d.e.Register(&region.Region{Bytes: make([]byte, 8), Access: region.Read}); err != nil || d.pinned > 0 {
		t.Fatalf("%d pins; %v", d.pinned, err)
	}
}

// slowDevice holds up each Unpin until it is let through.
type slowDevice struct {
	Device
	proceed chan struct{}
}

func (d slowDevice) Unpin(any) { <-d.proceed }

func TestSlowDeregistrationHoldsUpOnlyItsRegion(t *testing.T) {
	a, b, ab, _ := pair(t, 1)
	closed, other := b.share(8, everyRight), b.share(8, everyRight)
	closed.Device = b
	slow := slowDevice{b.e.Device, make(chan struct{})}
	b.e.Device, b.e.worker = slow, NewWorker(func() {})
	if b.withdraw(closed) || a.do(ab, transport.RMA{Verb: transport.FetchAdd, Ref: other.Ref}).Err != nil || len(b.released) > 0 {
		t.Fatal("the region was released early, or the other was not served")
	}
	close(slow.proceed)
	b.e.worker.Flush()
	a.net.until("released", func() bool { return len(b.released) == 1 })
}

func TestCancel(t *testing.T) {
	a, b, ab, _ := pair(t, 1)
	r := b.share(10000, everyRight)
	early := &transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref, Operand: 1}
	ab.Post(early)
	ab.Cancel(early)
	late := longWrite(a, ab, r)
	if short := a.do(ab, transport.RMA{Verb: transport.FetchAdd, Ref: r.Ref}); short.Err != nil || slices.Contains(ab.completed, late) {
		t.Fatal("a short access waited for a long one")
	}
	ab.Cancel(late)
	a.await(ab, late)
	if !errors.Is(early.Err, context.Canceled) || early.InDoubt || !errors.Is(late.Err, context.Canceled) || !late.InDoubt {
		t.Fatal(early.Err, early.InDoubt, late.Err, late.InDoubt)
	}
	if len(a.links[0].transfers) > 0 || r.Bytes[9999] != 0 {
		t.Fatal("the cancelled write went on")
	}
}

func pinned(regions []*region.Region) (n int) {
	for _, r := range regions {
		if r.Device != nil {
			n++
		}
	}
	return n
}

// Whatever crosses whatever, every operation ends once, the fake device sees no
// bad access, and all memory is released.
func TestRandomUse(t *testing.T) {
	for seed := range uint64(200) {
		a, b, ab, ba := pair(t, seed)
		random := a.net.rand
		regions := []*region.Region{b.share(500, everyRight), b.share(500, everyRight)}
		var ops []*transport.RMA
		waits := 0
		for range 200 {
			switch i, dice := random.IntN(2), random.IntN(10); {
			case dice < 3:
				op := &transport.RMA{Verb: transport.Verb(1 + random.IntN(4)), Ref: regions[i].Ref, Buf: make([]byte, random.IntN(520))}
				ops = append(ops, op)
				ab.Post(op)
				if k := ab.Conn.(*conn).keys[op.Ref]; dice == 0 && k != nil {
					k.once = true // Post takes that only of long reads
				}
			case dice == 3 && len(ops) > 0:
				ab.Cancel(ops[random.IntN(len(ops))])
			case dice == 4:
				if !b.withdraw(regions[i]) {
					waits++
				}
				regions[i] = b.share(500, everyRight)
			default:
				a.net.step()
			}
		}
		if ab.ended || ba.ended {
			t.Fatalf("seed %d: %v, %v", seed, ab.why, ba.why)
		}
		[]func(){ab.Close, ba.Close, ab.Abort, ba.Abort, func() { b.stopped = true }}[seed%5]()
		a.net.until("one side ended", func() bool { return ab.ended })
		b.stopped = false
		a.net.until("both ended", func() bool { return ba.ended })
		a.net.run(3 * time.Millisecond) // for the worker
		if len(ab.completed) != len(ops) || len(b.released) != waits || b.pinned != pinned(regions) || len(b.links[0].grants) > 0 {
			t.Fatalf("seed %d: %d of %d completed, %d of %d released", seed, len(ab.completed), len(ops), len(b.released), waits)
		}
		if err := b.e.Close(); err != nil || b.pinned > 0 {
			t.Fatalf("seed %d: Close left regions, or failed: %v", seed, err)
		}
	}
}
