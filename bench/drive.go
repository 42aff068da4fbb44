package bench

import (
	"context"
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/rma"
)

var opKinds = map[Op]fabric.OpKind{
	Send: fabric.OpSend, Write: fabric.OpWrite, Read: fabric.OpRead, Atomic: fabric.OpFetchAdd, Swap: fabric.OpCompareSwap,
}

// fabricDriver makes a flow's traffic on the fabric.
//
// Unverified operations are all alike, so the loops only post them again.
// Verified ones go in batches of up to a window: staged, run, then inspected.
type fabricDriver struct {
	flow
	queue *fabric.Queue
	ops   []fabric.Op
	ended []fabric.Completion
	buf   []byte
	// base is where the flow's part of the server's region starts.
	base int64
	// echo receives the answers of a ping-pong.
	echo      []byte
	scattered *scatteredEcho
	// found holds each atomic's result in a batch, and seen tells them apart.
	found []uint64
	seen  []bool
	// swaps counts the compare-swaps on each slot's word.
	swaps []uint64
	note  [noteSize]byte
}

// A note asks the server to inspect its region: the first operation of a batch, and how many there were.
const noteSize = 2 * wordSize

func newFabricDriver(l flow, key rma.Key, index int) *fabricDriver {
	s := l.spec
	d := &fabricDriver{
		flow:  l,
		queue: l.ep.NewQueue(),
		ops:   make([]fabric.Op, s.Window),
		ended: make([]fabric.Completion, s.Window),
		base:  int64(index) * int64(s.flowBytes()),
		found: make([]uint64, s.Window),
		seen:  make([]bool, s.Window),
		swaps: make([]uint64, s.Window),
	}
	buf := touch(make([]byte, s.slots()*s.Size))
	d.buf = buf
	for i := range d.ops {
		op := fabric.Op{Kind: opKinds[s.Op], ID: uint64(i), Peer: l.peer, Tag: l.tag, Key: key, Offset: d.base}
		if s.Op == Atomic {
			op.Operand = 1
		} else {
			op.Offset += int64(i % s.slots() * s.Size)
		}
		if !s.Op.onWord() {
			l.setBuffer(&op, l.slot(buf, i%s.slots()))
		}
		d.ops[i] = op
	}
	if s.Op == Send && s.Test == Latency {
		if d.echo = buf; s.Verify {
			d.echo = touch(make([]byte, s.Size))
		}
		d.scattered = l.newScatteredEcho(buf, d.echo)
	}
	return d
}

func (d *fabricDriver) close() {
	_ = d.queue.Close() // its operations' errors have been seen
	d.scattered.close()
}

func (d *fabricDriver) once(ctx context.Context) (err error) {
	op := &d.ops[0]
	if op.Pieces != nil {
		return d.oncePieces(ctx, op)
	}
	switch op.Kind {
	case fabric.OpSend:
		if err = d.peer.Send(ctx, op.Tag, op.Buf); err == nil {
			err = d.checkEcho(d.ep.Recv(ctx, d.match(), d.echo))
		}
	case fabric.OpWrite:
		err = d.peer.Write(ctx, op.Key, op.Offset, op.Buf)
	case fabric.OpRead:
		err = d.peer.Read(ctx, op.Key, op.Offset, op.Buf)
	case fabric.OpFetchAdd:
		d.found[0], err = d.peer.FetchAdd(ctx, op.Key, op.Offset, op.Operand)
	default:
		d.found[0], err = d.peer.CompareSwap(ctx, op.Key, op.Offset, op.Expect, op.Operand)
	}
	return err
}

func (d *fabricDriver) oncePieces(ctx context.Context, op *fabric.Op) error {
	switch op.Kind {
	case fabric.OpWrite:
		return d.peer.WriteMany(ctx, op.Pieces)
	case fabric.OpRead:
		return d.peer.ReadMany(ctx, op.Pieces)
	}
	if _, err := d.scattered.do(ctx, &d.scattered.send); err != nil {
		return err
	}
	return d.checkEcho(d.scattered.do(ctx, &d.scattered.receive))
}

func (d *fabricDriver) checkEcho(m fabric.Message, err error) error {
	if err == nil && m.Len != len(d.echo) {
		return mismatch("an echo of %d bytes has %d", len(d.echo), m.Len)
	}
	return err
}

func (d *fabricDriver) stream(ctx context.Context, until limit) (int64, error) {
	if d.spec.Verify {
		return d.streamBatches(ctx, until)
	}
	var started int64
	for flying := 0; ; {
		if n := until.allow(started, len(d.ops)-flying, mono.Now()); n > 0 {
			d.queue.Post(d.ops[:n]...)
			started, flying = started+int64(n), flying+n
		} else if flying == 0 {
			d.seq += uint64(started)
			return started, nil
		}
		ended, err := d.wait(ctx)
		if err != nil {
			return 0, err
		}
		flying -= len(ended)
	}
}

func (d *fabricDriver) wait(ctx context.Context) ([]fabric.Completion, error) {
	n, err := d.queue.Wait(ctx, d.ended)
	for i := range d.ended[:n] {
		if d.ended[i].Err != nil {
			return nil, d.ended[i].Err
		}
	}
	return d.ended[:n], err
}

func (d *fabricDriver) streamBatches(ctx context.Context, until limit) (done int64, err error) {
	for {
		n := until.allow(done, len(d.ops), mono.Now())
		if n == 0 {
			return done, nil
		}
		d.stageBatch(n)
		d.queue.Post(d.ops[:n]...)
		for left := n; left > 0; {
			ended, err := d.wait(ctx)
			if err != nil {
				return 0, err
			}
			for i := range ended {
				d.found[ended[i].ID] = ended[i].Value
			}
			left -= len(ended)
		}
		if err := d.inspectBatch(ctx, n); err != nil {
			return 0, err
		}
		done += int64(n)
	}
}

func (d *fabricDriver) stage()                            { d.stageBatch(1) }
func (d *fabricDriver) inspect(ctx context.Context) error { return d.inspectBatch(ctx, 1) }

func (d *fabricDriver) stageBatch(n int) {
	for i := range n {
		op, seq := &d.ops[i], d.seq+uint64(i)
		switch op.Kind {
		case fabric.OpSend, fabric.OpWrite:
			d.data.fill(d.slot(d.buf, i), d.position(seq))
		case fabric.OpRead:
			clear(d.slot(d.buf, i))
			op.Offset = d.base + int64(seq%readShifts)
			d.setBuffer(op, d.slot(d.buf, i))
		case fabric.OpCompareSwap:
			op.Expect, op.Operand = d.swaps[i], d.swaps[i]+1
		}
	}
}

func (d *fabricDriver) inspectBatch(ctx context.Context, n int) error {
	first := d.seq
	d.seq += uint64(n)
	switch d.spec.Op {
	case Send: // the server inspects what it receives
		return d.data.check(d.echo, d.position(first))
	case Write:
		return d.askInspection(ctx, first, n)
	case Read:
		for i := range n {
			if err := d.data.check(d.slot(d.buf, i), uint64(d.ops[i].Offset-d.base)); err != nil {
				return err
			}
		}
	case Atomic: // they run in any order, and must find each value once
		clear(d.seen)
		for _, v := range d.found[:n] {
			if v-first >= uint64(n) || d.seen[v-first] {
				return mismatch("a fetch-add found %d, where each of %d to %d was due once", v, first, d.seq-1)
			}
			d.seen[v-first] = true
		}
	case Swap:
		for i, v := range d.found[:n] {
			if v != d.swaps[i] {
				return mismatch("a compare-swap found %d, not %d", v, d.swaps[i])
			}
			d.swaps[i]++
		}
	}
	return nil
}

// askInspection has the owner of the memory look at it. Its verdict comes with the pass's reply.
func (d *fabricDriver) askInspection(ctx context.Context, first uint64, n int) error {
	binary.LittleEndian.PutUint64(d.note[:], first)
	binary.LittleEndian.PutUint64(d.note[wordSize:], uint64(n))
	if err := d.peer.Send(ctx, d.tag, d.note[:]); err != nil {
		return err
	}
	_, err := d.ep.Recv(ctx, d.match(), nil)
	return err
}

func (d *fabricDriver) finish(ctx context.Context) error { return d.endPass(ctx, d.queue, d.ended) }

// endPass tells the server how many operations the flow has done, and waits until it has them all.
func (l *flow) endPass(ctx context.Context, queue *fabric.Queue, ended []fabric.Completion) error {
	queue.Post(fabric.Op{Kind: fabric.OpSend, Peer: l.peer, Tag: l.tag, Data: l.seq})
	if _, err := queue.Wait(ctx, ended); err != nil {
		return err
	}
	if ended[0].Err != nil {
		return ended[0].Err
	}
	_, err := l.ep.Recv(ctx, l.match(), nil)
	return err
}
