package wire

import "github.com/xfab-io/xfab/internal/region"

// RecordKind says what a record of the stream is.
type RecordKind uint8

// The kinds of record. Those from Write to CompareSwap hold a Request.
const (
	Message RecordKind = iota + 1
	// Write carries its data along. LongWrite sends it in pieces after Proceed.
	Write
	LongWrite
	// Read is answered by Done with the data or by pieces, as the target likes.
	Read
	FetchAdd
	CompareSwap
	// Proceed, Done and Cancel hold a Reply.
	Proceed
	Done
	Cancel
	// Finish ends the stream and the session.
	Finish
	// Repeat holds the kind and the body of an atomic's record. That atomic was
	// sent as a direct request, and may have taken effect already.
	Repeat
)

// Needs is the right that a request of this kind requires of a region.
func (k RecordKind) Needs() region.Access {
	switch k {
	case Write, LongWrite:
		return region.Write
	case Read:
		return region.Read
	}
	return region.Atomic
}

const (
	// RecordHeader is the kind and the length of what follows.
	RecordHeader = 1 + 2
	// MaxRecord bounds a record with its header.
	MaxRecord = 17 << 10
	// MaxOps bounds the operations that one end has under way. An operation's
	// id modulo MaxOps is a slot that no other of them has.
	MaxOps = 256

	requestHeader = 8 + 4 + 16 + 8
	replyHeader   = 8 + 1
)

// AppendRecord starts a record of which size more bytes follow.
func AppendRecord(b []byte, kind RecordKind, size int) []byte {
	return append(b, byte(kind), byte(size), byte(size>>8))
}

// RecordSize returns the whole length of the record that starts p. While that
// is not known yet, it returns more than len(p).
func RecordSize(p []byte) int {
	if len(p) < RecordHeader {
		return RecordHeader
	}
	return RecordHeader + int(le.Uint16(p[1:]))
}

// Request is an access to the receiver's memory.
type Request struct {
	Kind   RecordKind
	Op     uint64
	Ref    region.Ref
	Offset uint64
	// Length is that of the access. Only LongWrite and Read send it.
	Length          int
	Operand, Expect uint64
	// Data is a Write's.
	Data []byte
}

// Size is the length of the whole record.
func (r *Request) Size() int { return RecordHeader + requestHeader + requestTail(r.Kind) + len(r.Data) }

func requestTail(kind RecordKind) int {
	switch kind {
	case LongWrite, Read:
		return 4
	case FetchAdd:
		return 8
	case CompareSwap:
		return 16
	}
	return 0
}

// Append adds the whole record to b.
func (r *Request) Append(b []byte) []byte {
	return r.appendBody(AppendRecord(b, r.Kind, r.Size()-RecordHeader))
}

// AppendRepeat adds the atomic r to b as a Repeat, which is a byte longer.
func (r *Request) AppendRepeat(b []byte) []byte {
	return r.appendBody(append(AppendRecord(b, Repeat, 1+r.Size()-RecordHeader), byte(r.Kind)))
}

// ParseRepeat reads what follows the header of a Repeat.
func (r *Request) ParseRepeat(p []byte) error {
	if len(p) == 0 || RecordKind(p[0]) != FetchAdd && RecordKind(p[0]) != CompareSwap {
		return ErrMalformed
	}
	return r.Parse(RecordKind(p[0]), p[1:])
}

func (r *Request) appendBody(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint64(b, r.Op), r.Ref.ID)
	b = le.AppendUint64(append(b, r.Ref.Token[:]...), r.Offset)
	switch r.Kind {
	case LongWrite, Read:
		return le.AppendUint32(b, uint32(r.Length))
	case FetchAdd:
		return le.AppendUint64(b, r.Operand)
	case CompareSwap:
		return le.AppendUint64(le.AppendUint64(b, r.Operand), r.Expect)
	}
	return append(b, r.Data...)
}

// Parse reads what follows the header of a record of the given kind.
func (r *Request) Parse(kind RecordKind, p []byte) error {
	if len(p) < requestHeader || kind != Write && len(p) != requestHeader+requestTail(kind) {
		return ErrMalformed
	}
	*r = Request{Kind: kind, Op: le.Uint64(p), Offset: le.Uint64(p[28:]), Length: region.WordSize}
	r.Ref = region.Ref{ID: le.Uint32(p[8:]), Token: [16]byte(p[12:])}
	switch tail := p[requestHeader:]; kind {
	case LongWrite, Read:
		r.Length = int(le.Uint32(tail))
	case FetchAdd:
		r.Operand = le.Uint64(tail)
	case CompareSwap:
		r.Operand, r.Expect = le.Uint64(tail), le.Uint64(tail[8:])
	default:
		r.Data, r.Length = tail, len(tail)
	}
	return nil
}

// Reply is a word about an operation that is under way.
type Reply struct {
	Op uint64
	// Verdict and Data are a Done's: the bytes read, or the word that an atomic found.
	Verdict region.Verdict
	Data    []byte
}

// Size is the length of the whole record.
func (r *Reply) Size() int { return RecordHeader + replyHeader + len(r.Data) }

// Append adds the whole record to b.
func (r *Reply) Append(b []byte, kind RecordKind) []byte {
	b = le.AppendUint64(AppendRecord(b, kind, replyHeader+len(r.Data)), r.Op)
	return append(append(b, byte(r.Verdict)), r.Data...)
}

// Parse reads what follows the header of a record.
func (r *Reply) Parse(p []byte) error {
	if len(p) < replyHeader {
		return ErrMalformed
	}
	*r = Reply{Op: le.Uint64(p), Verdict: region.Verdict(p[8]), Data: p[replyHeader:]}
	return nil
}
