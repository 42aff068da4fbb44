package engine

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/internal/region"
)

// version is the newest format that this code speaks. docs/messages.md has it in full.
const version = 1

// frameKind is the low six bits of a frame's first byte.
type frameKind uint8

const (
	frameHello frameKind = iota + 1
	frameWelcome
	frameReject
	frameEager
	frameOffer
	frameNotify
	frameTaken
	frameWithdraw
	framePlaced
	frameFlush
	frameFlushed
	frameReceipt
	frameStarved
	frameFull
	frameRecall
	frameRelease
	frameBye

	// firstOptional and up are skipped by a side that does not know them.
	firstOptional frameKind = 32
)

const (
	kindMask   = 0x3f
	hasData    = 0x40
	hasReceipt = 0x80
)

// The codes of a reject frame.
const (
	rejectedByAdmit = iota
	rejectedNoService
	rejectedLimit
	rejectedVersion
)

// The codes of a taken frame.
const (
	takenWhole = iota
	takenFailed
	takenFaulted // the sender's buffer could not be read
)

// receipt rides on any frame. It counts from the previous one.
type receipt struct {
	credit   uint64 // bytes of room granted
	messages uint64 // messages that have arrived
}

// frame is one back-end message. Each kind uses the fields that layouts gives it.
type frame struct {
	kind frameKind
	receipt
	tag, data uint64
	number    uint64 // a version, length, offset, amount or sequence number
	code      uint64 // features, a reason or a verdict
	ref       region.Ref
	inset     []byte // a service's name, a reason, or the bytes of a write
	body      []byte // a hello, a reply or a message
}

// layout is a set of fields. On the wire they are in this order.
type layout uint8

const (
	withTag layout = 1 << iota
	withNumber
	withCode
	withRef
	withInset
	withSizedBody // has its length in front, so that extensions may follow
	withBody      // runs to the end
)

var layouts = [kindMask + 1]layout{
	frameHello:    withNumber | withCode | withInset | withSizedBody,
	frameWelcome:  withNumber | withCode | withSizedBody,
	frameReject:   withCode | withInset,
	frameEager:    withTag | withBody,
	frameOffer:    withTag | withNumber | withRef,
	frameNotify:   withTag | withNumber | withRef | withInset | withBody,
	frameTaken:    withNumber | withCode,
	frameWithdraw: withNumber,
	framePlaced:   withCode,
	frameFlush:    withNumber,
	frameFlushed:  withNumber,
	frameStarved:  withNumber,
	frameRecall:   withNumber,
	frameRelease:  withNumber,
}

// appendStart appends the first byte and the receipt.
func appendStart(b []byte, kind frameKind, r receipt, data uint64) []byte {
	first := byte(kind)
	if data != 0 {
		first |= hasData
	}
	if r == (receipt{}) {
		return append(b, first)
	}
	return binary.AppendUvarint(binary.AppendUvarint(append(b, first|hasReceipt), r.credit), r.messages)
}

func appendTag(b []byte, tag, data uint64) []byte {
	b = binary.LittleEndian.AppendUint64(b, tag)
	if data != 0 {
		b = binary.LittleEndian.AppendUint64(b, data)
	}
	return b
}

// appendHead appends all of the frame that goes before f.body.
func (f *frame) appendHead(b []byte) []byte {
	b = appendStart(b, f.kind, f.receipt, f.data)
	has := layouts[f.kind]
	if has&withTag != 0 {
		b = appendTag(b, f.tag, f.data)
	}
	if has&withNumber != 0 {
		b = binary.AppendUvarint(b, f.number)
	}
	if has&withCode != 0 {
		b = binary.AppendUvarint(b, f.code)
	}
	if has&withRef != 0 {
		b = append(binary.LittleEndian.AppendUint32(b, f.ref.ID), f.ref.Token[:]...)
	}
	if has&withInset != 0 {
		b = append(binary.AppendUvarint(b, uint64(len(f.inset))), f.inset...)
	}
	if has&withSizedBody != 0 {
		b = binary.AppendUvarint(b, uint64(len(f.body)))
	}
	return b
}

// parse fills the zero frame f, which then points into b, and reports whether b
// is well formed.
func (f *frame) parse(b []byte) bool {
	if len(b) == 0 {
		return false
	}
	r := reader{b: b, at: 1}
	f.kind = frameKind(b[0] & kindMask)
	if b[0]&hasReceipt != 0 {
		f.credit, f.messages = r.uvarint(), r.uvarint()
	}
	has := layouts[f.kind]
	if has&withTag != 0 {
		f.tag = r.uint64()
		if b[0]&hasData != 0 {
			f.data = r.uint64()
		}
	}
	if has&withNumber != 0 {
		f.number = r.uvarint()
	}
	if has&withCode != 0 {
		f.code = r.uvarint()
	}
	if has&withRef != 0 {
		if ref := r.bytes(4 + 16); ref != nil {
			f.ref = region.Ref{ID: binary.LittleEndian.Uint32(ref), Token: [16]byte(ref[4:])}
		}
	}
	if has&withInset != 0 {
		f.inset = r.bytes(r.uvarint())
	}
	if has&withSizedBody != 0 {
		f.body = r.bytes(r.uvarint())
	} else if has&withBody != 0 {
		f.body = b[r.at:]
	}
	return !r.short
}

// parseEager is parse for the eager frame b, which is by far the commonest kind.
// body is nil unless b is well formed.
func parseEager(b []byte) (r receipt, tag, data uint64, body []byte) {
	first, b := b[0], b[1:]
	if first&hasReceipt != 0 {
		var n, m int
		if r.credit, n = binary.Uvarint(b); n > 0 {
			r.messages, m = binary.Uvarint(b[n:])
		}
		if m <= 0 {
			return r, 0, 0, nil
		}
		b = b[n+m:]
	}
	switch {
	case first&hasData == 0 && len(b) >= 8:
		return r, binary.LittleEndian.Uint64(b), 0, b[8:]
	case len(b) >= 16:
		return r, binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[8:]), b[16:]
	}
	return r, 0, 0, nil
}

// reader gives zeros once it has run out.
type reader struct {
	b     []byte
	at    int
	short bool
}

func (r *reader) bytes(n uint64) []byte {
	if n > uint64(len(r.b)-r.at) {
		r.short = true
		return nil
	}
	r.at += int(n)
	return r.b[r.at-int(n) : r.at]
}

func (r *reader) uint64() uint64 {
	if b := r.bytes(8); b != nil {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

func (r *reader) uvarint() uint64 {
	v, n := binary.Uvarint(r.b[r.at:])
	if n <= 0 {
		r.short = true
		return 0
	}
	r.at += n
	return v
}
