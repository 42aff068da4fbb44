package engine

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/internal/region"
)

// A frame is a header and then the fields of its kind. doc.go has them in full.

var le = binary.LittleEndian

// header is the kind with its flag, one byte that depends on the kind, and the
// length of the rest.
type header uint32

const headerSize = 4

func parseHeader(b []byte) header { return header(le.Uint32(b)) }

func (h header) kind() frameKind { return frameKind(h) &^ hasData }
func (h header) length() int     { return int(h >> 16) }
func (h header) isData() bool    { return h.kind() == frameWriteData || h.kind() == frameReadData }

// arrived is how many more messages the frame's sender has got. A data frame has slot there instead.
func (h header) arrived() uint64 { return uint64(uint8(h >> 8)) }
func (h header) slot() uint64    { return uint64(uint8(h >> 8)) }

// maxArrived is the most that one header can count.
const maxArrived = 255

type frameKind uint8

const (
	frameHello frameKind = iota + 1
	frameWelcome
	frameReject
	frameClose
	frameMessage
	frameNotify
	framePlaced
	frameRendezvous
	frameTaken
	frameWithdraw
	frameFlush
	frameFlushed
	frameCredit
	frameStarved
	frameFull
	frameRecall
	frameRelease
	frameWrite
	frameRead
	frameFetchAdd
	frameCompareSwap
	frameDone
	frameCancel
	frameWriteData
	frameReadData
	// frameNextMessage is a message with the tag of the one before, and no word of data.
	frameNextMessage
	// frameWriteList and frameReadList name up to maxListed extents. Their number is the offset
	// at which the data starts, and their code is zero or the number in the label of its chunks.
	frameWriteList
	frameReadList
	// frameDropped names a message whose push has not delivered it.
	frameDropped
	// frameBulk passes between the two sides' transport.BulkConn.
	frameBulk
	// frameServed counts accesses that the transport has carried out.
	frameServed

	// firstOptional and up are skipped by a side that does not know them.
	firstOptional frameKind = 64
)

// hasData says that a word of data follows the tag.
const hasData = 0x80

// The codes of a reject frame.
const (
	rejectedByAdmit = iota
	rejectedNoService
	rejectedLimit
)

// The codes of a taken frame.
const (
	takenWhole = iota
	takenFailed
	takenFaulted // the sender's buffer could not be read
	takenInTime  // whole, by a receive that came in time for a push
	takenAtOnce  // or that was waiting
)

// The bits of a rendezvous frame's code.
const (
	offerGathered = 1 << iota // the message is in pieces, which only a list request reaches
	offerPushed
)

// frame is any frame but one of data. Each kind uses the fields that layouts gives it.
type frame struct {
	kind      frameKind
	tag, data uint64
	number    uint64 // a length, amount or sequence number
	code      uint64 // a reason, a verdict or a count
	slot      uint64
	ref       region.Ref
	offset    uint64
	inset     []byte // a service's name, a reason, or the bytes of a write
	body      []byte // a hello, a reply, a message, or the bytes of a small access
}

// layout is a set of fields. On the wire they are in this order, and the body follows.
type layout uint8

const (
	withTag layout = 1 << iota
	withSlot
	withNumber
	withCode
	withRef
	withOffset
	withInset
)

var layouts = [hasData]layout{
	frameHello:       withInset,
	frameReject:      withCode | withInset,
	frameMessage:     withTag,
	frameNotify:      withTag | withRef | withOffset | withInset,
	framePlaced:      withCode,
	frameRendezvous:  withTag | withNumber | withCode | withRef,
	frameTaken:       withNumber | withCode,
	frameWithdraw:    withNumber,
	frameFlush:       withNumber,
	frameFlushed:     withNumber,
	frameCredit:      withNumber | withCode,
	frameStarved:     withNumber,
	frameFull:        withNumber | withCode,
	frameRecall:      withNumber,
	frameRelease:     withNumber,
	frameWrite:       withSlot | withNumber | withRef | withOffset,
	frameRead:        withSlot | withNumber | withRef | withOffset,
	frameFetchAdd:    withSlot | withNumber | withRef | withOffset,
	frameCompareSwap: withSlot | withNumber | withCode | withRef | withOffset,
	frameDone:        withSlot | withNumber | withCode,
	frameCancel:      withSlot,
	frameWriteList:   withSlot | withNumber | withCode,
	frameReadList:    withSlot | withNumber | withCode,
	frameDropped:     withNumber,
}

// appendTag starts a frame that has a tag. Its length is yet to be set.
func appendTag(b []byte, kind frameKind, tag, data uint64) []byte {
	if data == 0 {
		return le.AppendUint64(le.AppendUint32(b, uint32(kind)), tag)
	}
	return le.AppendUint64(le.AppendUint64(le.AppendUint32(b, uint32(kind|hasData)), tag), data)
}

// splitTag undoes appendTag for what follows the header. rest is nil if b is too short.
func splitTag(h header, b []byte) (tag, data uint64, rest []byte) {
	switch {
	case h&hasData == 0 && len(b) >= 8:
		return le.Uint64(b), 0, b[8:]
	case len(b) >= 16:
		return le.Uint64(b), le.Uint64(b[8:]), b[16:]
	}
	return 0, 0, nil
}

// finishHead completes the header of a frame that consists of head and so many more bytes.
func finishHead(head []byte, arrived uint64, more int) []byte {
	head[1] = byte(arrived)
	le.PutUint16(head[2:], uint16(len(head)-headerSize+more))
	return head
}

// appendHead appends all that goes before f.body to the empty b, for finishHead.
func (f *frame) appendHead(b []byte) []byte {
	has := layouts[f.kind]
	if has&withTag != 0 {
		b = appendTag(b, f.kind, f.tag, f.data)
	} else {
		b = le.AppendUint32(b, uint32(f.kind))
	}
	if has&withSlot != 0 {
		b = append(b, byte(f.slot))
	}
	if has&withNumber != 0 {
		b = binary.AppendUvarint(b, f.number)
	}
	if has&withCode != 0 {
		b = binary.AppendUvarint(b, f.code)
	}
	if has&withRef != 0 {
		b = appendRef(b, &f.ref)
	}
	if has&withOffset != 0 {
		b = binary.AppendUvarint(b, f.offset)
	}
	if has&withInset != 0 {
		b = append(binary.AppendUvarint(b, uint64(len(f.inset))), f.inset...)
	}
	return b
}

func appendRef(b []byte, ref *region.Ref) []byte {
	return append(le.AppendUint32(b, ref.ID), ref.Token[:]...)
}

// appendExtent adds to the body of a list request.
func appendExtent(b []byte, ref *region.Ref, offset uint64, length int) []byte {
	return binary.AppendUvarint(binary.AppendUvarint(appendRef(b, ref), offset), uint64(length))
}

// parse fills the zero frame f, which then points into b, from what follows the
// header h. It reports whether that is well formed.
func (f *frame) parse(h header, b []byte) bool {
	f.kind = h.kind()
	has, r := layouts[f.kind], fieldReader{rest: b}
	if has&withTag != 0 {
		f.tag, f.data, r.rest = splitTag(h, b)
		r.short = r.rest == nil
	}
	if has&withSlot != 0 {
		if slot := r.bytes(1); slot != nil {
			f.slot = uint64(slot[0])
		}
	}
	if has&withNumber != 0 {
		f.number = r.uvarint()
	}
	if has&withCode != 0 {
		f.code = r.uvarint()
	}
	if has&withRef != 0 {
		r.ref(&f.ref)
	}
	if has&withOffset != 0 {
		f.offset = r.uvarint()
	}
	if has&withInset != 0 {
		f.inset = r.bytes(r.uvarint())
	}
	f.body = r.rest
	return !r.short
}

// fieldReader gives zeros once it has run out.
type fieldReader struct {
	rest  []byte
	short bool
}

func (r *fieldReader) bytes(n uint64) (b []byte) {
	if n > uint64(len(r.rest)) {
		r.short = true
		return nil
	}
	b, r.rest = r.rest[:n], r.rest[n:]
	return b
}

func (r *fieldReader) ref(into *region.Ref) {
	if b := r.bytes(4 + 16); b != nil {
		into.ID, into.Token = le.Uint32(b), [16]byte(b[4:])
	}
}

func (r *fieldReader) uvarint() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.short = true
		return 0
	}
	r.rest = r.rest[n:]
	return v
}
