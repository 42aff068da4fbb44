package wire

import (
	"hash/crc32"

	"github.com/xfab-io/xfab/internal/region"
)

// A direct packet holds one small read or atomic, or its answer, at fixed
// offsets and outside packet numbering, so that an XDP program can turn the one
// into the other. Both have the same length. bpf/c/respond.h has them as structs.
const (
	// MaxDirectRead is the longest read that a direct request may ask for.
	MaxDirectRead = 256

	// directFields is what a request's checksum covers and follows.
	directFields = HeaderSize + 56
	// directData is where a reply's data starts.
	directData = HeaderSize + 16
)

// DirectSize is the length of the request and the reply for an access of length bytes.
func DirectSize(length int) int {
	return max(directFields, directData+(length+7)&^7) + ChecksumSize
}

// Verb says what a Request does.
type Verb uint8

// The verbs.
const (
	Read Verb = iota + 4
	FetchAdd
	CompareSwap
)

// Needs is the right that the verb requires of a region.
func (v Verb) Needs() region.Access {
	if v == Read {
		return region.Read
	}
	return region.Atomic
}

// Request is the body of a direct request. A session numbers them in Op, from 1.
type Request struct {
	Kind            Verb
	Op              uint64
	Ref             region.Ref
	Offset          uint64
	Length          int
	Operand, Expect uint64
}

// Append makes r a packet for the session, with the flags given. b is empty.
func (r *Request) Append(b []byte, to SessionID, flags Flags) []byte {
	b = Header{Type: DirectRequest, Flags: flags, Session: to}.Append(b)
	b = le.AppendUint64(le.AppendUint64(b, r.Op), r.Offset)
	b = le.AppendUint64(le.AppendUint64(b, r.Operand), r.Expect)
	b = le.AppendUint32(append(b, r.Ref.Token[:]...), r.Ref.ID)
	b = append(le.AppendUint16(b, uint16(r.Length)), byte(r.Kind), 0)
	return padTo(AppendChecksum(b), DirectSize(r.Length))
}

// Parse reads a whole direct request.
func (r *Request) Parse(packet []byte) error {
	if len(packet) < DirectSize(0) {
		return ErrMalformed
	}
	if crc32.Checksum(packet[:directFields], castagnoli) != le.Uint32(packet[directFields:]) {
		return ErrChecksum
	}
	p := packet[HeaderSize:]
	*r = Request{
		Op: le.Uint64(p), Offset: le.Uint64(p[8:]), Operand: le.Uint64(p[16:]), Expect: le.Uint64(p[24:]),
		Ref:    region.Ref{Token: [16]byte(p[32:]), ID: le.Uint32(p[48:])},
		Length: int(le.Uint16(p[52:])), Kind: Verb(p[54]),
	}
	read := r.Kind == Read && r.Length <= MaxDirectRead
	atomic := (r.Kind == FetchAdd || r.Kind == CompareSwap) && r.Length == region.WordSize
	if !read && !atomic || len(packet) != DirectSize(r.Length) {
		return ErrMalformed
	}
	return nil
}

// Reply is the body of a direct reply.
type Reply struct {
	Op      uint64
	Verdict region.Verdict
	// Data is the bytes read, or the word that an atomic found.
	Data []byte
	// ByProgram is whether the XDP program answered, and not the process.
	ByProgram bool
}

// Append makes a a packet for the session, with the flags given. b is empty.
func (a *Reply) Append(b []byte, to SessionID, flags Flags) []byte {
	b = le.AppendUint64(Header{Type: DirectReply, Flags: flags, Session: to}.Append(b), a.Op)
	b = append(le.AppendUint16(b, uint16(len(a.Data))), byte(a.Verdict), 0, 0, 0, 0, 0)
	if a.ByProgram {
		b[HeaderSize+11] = 1
	}
	return AppendChecksum(padTo(append(b, a.Data...), DirectSize(len(a.Data))-ChecksumSize))
}

// Parse reads a whole direct reply.
func (a *Reply) Parse(packet []byte) error {
	p, ok := Checked(packet)
	if !ok {
		return ErrChecksum
	}
	if len(packet) < DirectSize(0) || len(packet) != DirectSize(int(le.Uint16(p[8:]))) {
		return ErrMalformed
	}
	data := packet[directData:][:le.Uint16(p[8:])]
	*a = Reply{le.Uint64(p), region.Verdict(p[10]), data, p[11]&1 != 0}
	return nil
}
