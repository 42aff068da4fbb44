package engine

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// longSize is several times what memnet has in flight.
const longSize = 2 << 20

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func fill(b []byte, v byte) []byte {
	copy(b, bytes.Repeat([]byte{v}, len(b)))
	return b
}

// do runs one operation to its end.
func (w *world) do(r Request, kind error) *Op {
	w.Helper()
	op := post(r.Peer.engine, r)
	w.run()
	w.finished(op, kind)
	return op
}

// everyOperation checks each kind on a new connection, with each size.
func (w *world) everyOperation(a, b *Engine, sizes ...int) {
	p, back := w.connect(a, b)
	for _, n := range sizes {
		mem, key := w.share(b, 8+n)
		data, got, message := noise(n), make([]byte, n), make([]byte, n)
		w.do(Request{Kind: Write, Peer: p, Key: key, Offset: 8, Buf: data}, nil)
		w.do(Request{Kind: Read, Peer: p, Key: key, Offset: 8, Buf: got}, nil)
		post(a, Request{Kind: Send, Peer: p, Tag: 1, Data: 2, Buf: data})
		w.do(Request{Kind: Recv, Peer: back, Tag: 1, Buf: message}, nil)
		if !bytes.Equal(mem[8:], data) || !bytes.Equal(got, data) || !bytes.Equal(message, data) {
			w.Fatalf("%d bytes, in pieces of %d, are damaged", n, w.cut)
		}
		clear(mem)
		w.do(Request{Kind: WriteNotify, Peer: p, Key: key, Offset: 8, Buf: data}, nil)
		w.do(Request{Kind: Recv, Peer: back}, nil)
		w.do(Request{Kind: FetchAdd, Peer: p, Key: key, Operand: 1 << 60}, nil)
		swap := w.do(Request{Kind: CompareSwap, Peer: p, Key: key, Expect: 1 << 60, Operand: 7}, nil)
		if !bytes.Equal(mem[8:], data) || swap.Value != 1<<60 || region.FetchAdd(mem, 0) != 7 {
			w.Fatalf("in pieces of %d, a notice of %d bytes or an atomic went wrong", w.cut, n)
		}
	}
}

func TestEveryOperationOfEverySize(t *testing.T) {
	inEveryMode(t, func(w *world) {
		w.everyOperation(w.open(Config{}), w.open(Config{}),
			0, 1, maxInline, maxInline+1, maxNotify, maxNotify+1, MaxEager, MaxEager+1, transport.MaxData, transport.MaxData+1, longSize)
		w.closeAll()
	})
}

func TestStreamsCutAtEveryByte(t *testing.T) {
	inEveryMode(t, func(w *world) {
		a, b := w.open(Config{}), w.open(Config{})
		for w.cut = 1; w.cut <= 64; w.cut++ { // past the longest head
			w.everyOperation(a, b, 0, 9, maxInline+1, MaxEager+1)
		}
		w.closeAll()
	})
}

func TestAForgedKeyFailsOneAccess(t *testing.T) {
	inEveryMode(t, func(w *world) {
		a, b := w.open(Config{}), w.open(Config{})
		p, _ := w.connect(a, b)
		r, err := b.Register(make([]byte, longSize), region.Read, nil)
		w.must(err)
		wrong := r.Ref
		wrong.Token[15]++
		const all = region.Read | region.Write | region.Atomic
		for _, n := range []int{8, longSize} {
			buf := fill(make([]byte, n), 1)
			for _, kind := range []Kind{Write, WriteNotify, FetchAdd, CompareSwap} {
				w.do(Request{Kind: kind, Peer: p, Key: region.NewKey(wrong, longSize, all), Buf: buf, Operand: 1}, region.ErrBadKey)
				w.do(Request{Kind: kind, Peer: p, Key: region.NewKey(r.Ref, longSize, all), Buf: buf, Operand: 1}, region.ErrDenied)
			}
			w.do(Request{Kind: Read, Peer: p, Key: region.NewKey(wrong, longSize, all), Buf: buf}, region.ErrBadKey)
			w.do(Request{Kind: Read, Peer: p, Key: region.NewKey(r.Ref, 2*longSize, all), Offset: longSize - 1, Buf: buf}, region.ErrRange)
			if slices.Min(buf) != 1 || slices.Max(r.Bytes) != 0 {
				w.Fatalf("a refused access of %d bytes touched memory", n)
			}
		}
		w.closeAll()
	})
}

func TestMoreAccessesThanSlots(t *testing.T) {
	inEveryMode(t, func(w *world) {
		const count, size = 3 * maxSlots, 2 * maxInline
		a, b := w.open(Config{}), w.open(Config{})
		p, _ := w.connect(a, b)
		word, wordKey := w.share(b, 8)
		mem, key := w.share(b, count*size)
		source, sourceKey := w.share(b, count*size)
		copy(source, noise(count*size))
		got := make([]byte, count*size)
		var ops []*Op
		for at := 0; at < count*size; at += size {
			ops = append(ops,
				post(a, Request{Kind: FetchAdd, Peer: p, Key: wordKey, Operand: 1}),
				post(a, Request{Kind: Write, Peer: p, Key: key, Offset: int64(at), Buf: source[at:][:size]}),
				post(a, Request{Kind: Read, Peer: p, Key: sourceKey, Offset: int64(at), Buf: got[at:][:size]}))
		}
		if w.mode != offloading && p.unslotted.Len() != len(ops)-maxSlots {
			w.Fatalf("%d accesses wait for a slot", p.unslotted.Len())
		}
		cancelled := post(a, Request{Kind: FetchAdd, Peer: p, Key: wordKey, Operand: 1})
		a.Cancel(cancelled, context.Canceled)
		w.run()
		w.finished(cancelled, context.Canceled)
		for _, op := range ops {
			w.finished(op, nil)
		}
		if !bytes.Equal(mem, source) || !bytes.Equal(got, source) || region.FetchAdd(word, 0) != count || cancelled.InDoubt {
			w.Fatalf("the accesses went wrong")
		}
		w.atRest(p)
		w.closeAll()
	})
}

// atRest checks that accesses have left nothing behind.
func (w *world) atRest(peers ...*Peer) {
	w.Helper()
	for _, p := range peers {
		serving := slices.ContainsFunc(p.serving, func(t *transfer) bool { return t != nil })
		if p.state != open || serving || p.slotsTaken()+p.unslotted.Len()+p.transfers.list.Len() != 0 || p.transfers.unsent != 0 {
			w.Fatalf("something is left, or the connection has ended: %+v", p)
		}
	}
}

// midway is a long access of ones, of which some have arrived and some are on their way.
type midway struct {
	a, b                *Engine
	out, in             *Peer
	region              *region.Region
	op                  *Op
	source, destination []byte
}

func (w *world) midway(kind Kind) (m midway) {
	m.a, m.b = w.open(Config{}), w.open(Config{})
	m.out, m.in = w.connect(m.a, m.b)
	m.source, m.destination = fill(make([]byte, longSize), 1), make([]byte, longSize)
	near, far, sender, receiver := m.source, m.destination, m.a, m.b
	if kind == Read {
		near, far, sender, receiver = far, near, receiver, sender
	}
	var err error
	m.region, err = m.b.Register(far, region.Read|region.Write, nil)
	w.must(err)
	m.op = post(m.a, Request{Kind: kind, Peer: m.out, Key: region.NewKey(m.region.Ref, longSize, m.region.Access), Buf: near})
	for _, e := range []*Engine{sender, receiver, sender} {
		w.run(e)
	}
	if m.destination[0] != 1 || m.destination[longSize-1] != 0 {
		w.Fatalf("the access is not half done")
	}
	return m
}

// reuse overwrites memory that has been given back, and checks that the access neither reads nor writes it.
func (w *world) reuse(m midway, memory []byte) {
	w.Helper()
	fill(memory, 2)
	w.run()
	if slices.Min(memory) != 2 || &memory[0] == &m.source[0] && slices.Max(m.destination) != 1 {
		w.Fatalf("an access of kind %d used memory that was given back", m.op.Kind)
	}
}

func TestCancelInMidTransfer(t *testing.T) {
	for _, kind := range []Kind{Write, Read} {
		inEveryMode(t, func(w *world) {
			m := w.midway(kind)
			buf := m.op.Buf
			m.a.Cancel(m.op, context.Canceled)
			w.run(m.a) // It needs no answer.
			if w.finished(m.op, context.Canceled); !m.op.InDoubt {
				w.Fatalf("a half done access is not in doubt")
			}
			w.reuse(m, buf)
			w.atRest(m.out, m.in)
			w.do(Request{Kind: kind, Peer: m.out, Key: m.op.Key, Buf: buf}, nil)
			if !bytes.Equal(m.source, m.destination) {
				w.Fatalf("the next access is damaged")
			}
			w.closeAll()
		}, plain, lending)
	}
}

func TestRegionClosesInMidTransfer(t *testing.T) {
	for _, kind := range []Kind{Write, Read} {
		inEveryMode(t, func(w *world) {
			m := w.midway(kind)
			m.b.Deregister(m.region, func() { w.reuse(m, m.region.Bytes) })
			if w.finished(m.op, region.ErrBadKey); !m.op.InDoubt {
				w.Fatalf("a half done access is not in doubt")
			}
			w.atRest(m.out, m.in)
			w.closeAll()
		}, plain, lending)
	}
}

func TestPeerClosesInMidTransfer(t *testing.T) {
	for _, kind := range []Kind{Write, Read} {
		for _, byTarget := range []bool{false, true} {
			inEveryMode(t, func(w *world) {
				m := w.midway(kind)
				closer, want := m.out, transport.ErrClosed
				if byTarget {
					closer, want = m.in, transport.ErrPeerClosed
				}
				var o outcome
				closer.Close(o.done)
				w.run()
				w.ended(&o, nil)
				if w.finished(m.op, want); !m.op.InDoubt {
					w.Fatalf("a half done access is not in doubt")
				}
				w.closeAll()
			}, plain, lending)
		}
	}
}

func TestAShortAccessPassesALongOne(t *testing.T) {
	inEveryMode(t, func(w *world) {
		m, passed := w.midway(Write), false
		_, key := w.share(m.b, 2*MaxEager)
		short := Request{Kind: Write, Peer: m.out, Key: key, Buf: make([]byte, 2*MaxEager)}
		m.a.root.Post(&Op{Request: short, Done: func(op *Op) { passed = op.Err == nil && m.op.Pending() }})
		if w.run(); !passed {
			w.Fatalf("it waited for the long one")
		}
	}, plain, lending)
}

func TestAnswersThatAreNotReadStayBounded(t *testing.T) {
	for _, kind := range []frameKind{frameFetchAdd, frameRead, frameRecall, frameFlush} {
		inEveryMode(t, func(w *world) {
			e := w.open(Config{Budget: MinBudget})
			raw, p := w.rawConnect(e)
			_, key := w.share(e, maxInline)
			ask, most := frame{kind: kind, number: maxInline}, 0
			ask.ref, _, _ = key.Parts()
			for i := 0; i < 100_000 && p.Err() == nil; i++ {
				ask.slot = uint64(i % maxSlots)
				raw.conn.Send(ask.marshal(), nil)
				w.run()
				most = max(most, len(p.backlog))
			}
			if !p.blocked && p.Err() == nil || most > 16<<10 {
				w.Fatalf("frames of kind %d left a backlog of %d bytes, or never filled the connection", kind, most)
			}
			if kind != frameFlush { // One answer serves for all of those.
				w.want(p.Err(), transport.ErrPeerLost)
			}
		}, plain, lending)
	}
}

func TestMessagePassesALongRead(t *testing.T) {
	inEveryMode(t, func(w *world) {
		a, b := w.open(Config{}), w.open(Config{})
		p, back := w.connect(a, b)
		_, key := w.share(b, longSize)
		read := post(a, Request{Kind: Read, Peer: p, Key: key, Buf: make([]byte, longSize)})
		recv := post(a, Request{Kind: Recv, Peer: p, Buf: make([]byte, MaxEager)})
		w.run(b)
		post(b, Request{Kind: Send, Peer: back, Buf: make([]byte, MaxEager)})
		for recv.Pending() {
			w.run(a)
			w.run(b)
		}
		if !read.Pending() {
			w.Fatalf("the message waited for the whole read")
		}
	}, plain)
}

// exceptAtomics is a device that leaves atomics to frames.
type exceptAtomics struct {
	transport.RMAConn
	taken int
}

func (c *exceptAtomics) Post(op *transport.RMA) bool {
	if op.Verb.Needs() == region.Atomic {
		return false
	}
	c.taken++
	return c.RMAConn.Post(op)
}

func TestDeviceDoesNotOvertakeACancelledFrame(t *testing.T) {
	w := newWorld(t)
	a, b := w.open(Config{}), w.open(Config{})
	p, _ := w.connect(a, b)
	_, key := w.share(b, 8)
	device := &exceptAtomics{RMAConn: p.offload}
	p.offload = device
	add := post(a, Request{Kind: FetchAdd, Peer: p, Key: key, Operand: 1})
	a.Cancel(add, context.Canceled)
	w.run(a)
	w.finished(add, context.Canceled)
	for taken := range 2 { // the first follows the frame, which is then answered
		if w.do(Request{Kind: Write, Peer: p, Key: key, Buf: make([]byte, 8)}, nil); device.taken != taken {
			t.Fatalf("the device has taken %d writes, want %d", device.taken, taken)
		}
	}
}
