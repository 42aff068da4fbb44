package session

import (
	"context"
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// initiator is this end's operations on the peer's memory.
type initiator struct {
	// slots grows up to wire.MaxOps, and free lists those not in use.
	slots  []opSlot
	free   []uint8
	serial uint64
	// waiting holds the operations that found no slot, with nil for the
	// cancelled. started counts those that have left it.
	waiting container.Queue[*transport.RMA]
	started uint64
	// failed holds the operations whose Completed awaits the next Tick.
	failed container.Queue[*transport.RMA]
}

// An operation's Scratch is its id, or one of these.
const (
	scratchFailed  = 0
	scratchWaiting = 1 << 63 // plus its place in line
)

// opSlot is an operation that the peer has been told of. After Cancel it stays
// without op until the peer has answered, which bounds the peer's work.
type opSlot struct {
	id   uint64 // zero if free
	op   *transport.RMA
	kind wire.RecordKind
	// proceeding is whether the peer has let a long write's data come.
	proceeding bool
	// awaited is whether it is counted in Host.awaited.
	awaited bool
	// faulted is whether a copy was cut short, at either end.
	faulted bool
	got     progress
}

// inDoubt tells whether the operation may have changed memory at either end.
func (o *opSlot) inDoubt() bool {
	switch o.kind {
	case wire.Read:
		return o.got.begun()
	case wire.LongWrite:
		return o.proceeding
	}
	return true
}

// find returns the slot of a live id, or nil.
func (in *initiator) find(id uint64) *opSlot {
	if i := int(id % wire.MaxOps); i < len(in.slots) && in.slots[i].id == id && id != 0 {
		return &in.slots[i]
	}
	return nil
}

func (in *initiator) full() bool { return len(in.free) == 0 && len(in.slots) == wire.MaxOps }

func (in *initiator) claim() *opSlot {
	i := len(in.slots)
	if last := len(in.free) - 1; last >= 0 {
		i, in.free = int(in.free[last]), in.free[:last]
	} else {
		in.slots = append(in.slots, opSlot{})
	}
	in.serial++
	in.slots[i].id = in.serial*wire.MaxOps + uint64(i)
	return &in.slots[i]
}

// fail ends op at the next Tick.
func (in *initiator) fail(op *transport.RMA, err error, inDoubt bool) {
	op.Err, op.InDoubt, op.Scratch = err, inDoubt, scratchFailed
	in.failed.Push(op)
}

// Post implements transport.Conn.
func (s *Session) Post(op *transport.RMA) {
	switch in := &s.ops; {
	case s.state > open:
		in.fail(op, s.failure(), false)
	case in.full():
		op.Scratch = scratchWaiting | (in.started + uint64(in.waiting.Len()))
		in.waiting.Push(op)
	default:
		s.start(op)
	}
	s.Stir()
}

// start gives op a slot and puts its request in the stream.
func (s *Session) start(op *transport.RMA) {
	if s.call.request.Op != 0 && s.call.tries == 0 {
		s.callByStream()
	}
	slot := s.ops.claim()
	r := wire.Request{Op: slot.id, Ref: op.Ref, Offset: op.Offset, Length: len(op.Buf), Operand: op.Operand, Expect: op.Expect}
	switch {
	case op.Verb == transport.Read:
		r.Kind = wire.Read
		if slot.awaited = len(op.Buf) >= minTrain*basePacket && !s.host.Strict; slot.awaited {
			s.host.awaited++
		}
	case op.Verb == transport.FetchAdd:
		r.Kind = wire.FetchAdd
	case op.Verb == transport.CompareSwap:
		r.Kind = wire.CompareSwap
	case s.roomInline(len(op.Buf)):
		r.Kind, r.Data = wire.Write, op.Buf
	default:
		r.Kind = wire.LongWrite
	}
	slot.op, slot.kind, op.Scratch = op, r.Kind, slot.id
	if r.Ref.Shared() && s.callDirect(&r) {
		return
	}
	s.out.reserve(s.host, r.Size(), true)
	s.out.bytes = r.Append(s.out.bytes)
}

// proceed starts a long write's data, which the target now expects.
func (s *Session) proceed(id uint64) {
	if slot := s.ops.find(id); slot != nil && slot.op != nil && slot.kind == wire.LongWrite && !slot.proceeding {
		slot.proceeding = true
		s.queueTransfer(piece{op: id, length: uint32(len(slot.op.Buf)), kind: wire.WritePiece})
	}
}

func (in *initiator) writeSource(p *piece) []byte {
	if slot := in.find(p.op); slot != nil && slot.op != nil {
		return slot.op.Buf[p.offset:][:p.length]
	}
	return nil
}

// reading returns the slot of a read that still wants its data, or nil.
func (in *initiator) reading(id uint64) *opSlot {
	if slot := in.find(id); slot != nil && slot.op != nil && slot.kind == wire.Read {
		return slot
	}
	return nil
}

// takeRead places a piece of a long read. One of a finished read touches nothing.
func (s *Session) takeRead(p *wire.Piece, data []byte) bool {
	slot := s.ops.reading(p.Op)
	if slot == nil {
		return true
	}
	taken, verdict := place(slot.op.Buf, &slot.got, p.Offset, data)
	if verdict != region.OK {
		s.abandon(slot, transport.ErrBuffer)
	} else if slot.got.whole == uint64(len(slot.op.Buf)) {
		s.complete(slot, nil)
	}
	return taken
}

// done takes the target's answer.
func (s *Session) done(r *wire.Reply) error {
	slot := s.ops.find(r.Op)
	if slot == nil {
		return nil
	}
	err := transport.VerdictError(r.Verdict)
	if op := slot.op; op != nil && r.Verdict == region.OK {
		switch {
		case op.Verb == transport.Write && len(r.Data) == 0:
		case op.Verb == transport.Read && len(r.Data) == len(op.Buf):
			if region.Copy(op.Buf, r.Data) != region.OK {
				err, slot.faulted = transport.ErrBuffer, true
			}
		case op.Verb >= transport.FetchAdd && len(r.Data) == region.WordSize:
			op.Result = binary.LittleEndian.Uint64(r.Data)
		default:
			return wire.ErrMalformed
		}
	}
	slot.faulted = slot.faulted || r.Verdict == region.Faulted && slot.kind == wire.Write
	s.complete(slot, err)
	return nil
}

// complete gives the slot to the next in line, and its operation back.
func (s *Session) complete(slot *opSlot, err error) {
	in, op := &s.ops, slot.op
	// A refusal had no effect, unless the region was closed in mid-transfer.
	inDoubt := err != nil && (slot.faulted || slot.proceeding || slot.got.begun())
	s.release(slot)
	for in.waiting.Len() > 0 && !in.full() {
		in.started++
		if next := in.waiting.Pop(); next != nil {
			s.start(next)
		}
	}
	if op != nil {
		op.Err, op.InDoubt = err, inDoubt
		s.Events.Completed(op)
	}
}

func (s *Session) release(slot *opSlot) {
	if slot.id == s.call.request.Op {
		s.call.end()
	}
	if slot.awaited {
		s.host.awaited--
	}
	s.ops.free = append(s.ops.free, uint8(slot.id%wire.MaxOps))
	slot.got.reset()
	*slot = opSlot{got: slot.got}
}

// Cancel implements transport.Conn. Whatever is posted afterwards follows the
// request and the Cancel in the stream, and so takes effect after them.
func (s *Session) Cancel(op *transport.RMA) {
	s.cancelDirect(op)
	in := &s.ops
	if op.Scratch&scratchWaiting != 0 {
		*in.waiting.At(int(op.Scratch - scratchWaiting - in.started)) = nil
		in.fail(op, context.Canceled, false)
		for in.waiting.Len() > 0 && *in.waiting.At(0) == nil {
			in.waiting.Pop()
			in.started++
		}
	} else if slot := in.find(op.Scratch); slot != nil && slot.op == op {
		s.abandon(slot, context.Canceled)
	}
	s.Stir()
}

// abandon fails the slot's operation without waiting for the peer's answer.
func (s *Session) abandon(slot *opSlot, err error) {
	s.ops.fail(slot.op, err, slot.inDoubt())
	if slot.op = nil; slot.kind == wire.Read || slot.kind == wire.LongWrite {
		s.reply(wire.Cancel, wire.Reply{Op: slot.id})
	}
}

// failOps fails every operation, as no answer will be read any more.
func (s *Session) failOps(err error) {
	in := &s.ops
	for i := range in.slots {
		if slot := &in.slots[i]; slot.id != 0 {
			if slot.op != nil {
				in.fail(slot.op, err, slot.inDoubt())
			}
			s.release(slot)
		}
	}
	for ; in.waiting.Len() > 0; in.started++ {
		if op := in.waiting.Pop(); op != nil {
			in.fail(op, err, false)
		}
	}
}

// trim gives back the memory of an idle initiator.
func (in *initiator) trim() {
	if len(in.free) == len(in.slots) {
		in.slots, in.free = nil, nil
	}
	in.waiting.Trim()
	in.failed.Trim()
}
