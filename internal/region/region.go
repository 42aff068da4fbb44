// Package region guards the memory that peers may reach. Package rma is its
// public face. It does no I/O and no locking: the endpoint's lock covers it.
package region

// Access is a set of rights. The values are on the wire and in marshalled keys.
type Access uint8

// The rights that a region can grant.
const (
	Read Access = 1 << iota
	Write
	Atomic
)

// WordSize is the size and the alignment of an atomic's operand.
const WordSize = 8

// Ref names a region to its owner: a slot in the table, and the secret that
// proves the right to it.
type Ref struct {
	ID    uint32
	Token [16]byte
}

// Verdict is the outcome of checking an access. The values are on the wire.
type Verdict uint8

// The verdicts, in the order in which they are checked.
const (
	OK Verdict = iota
	BadKey
	Denied
	OutOfRange
	Misaligned
	// Faulted says that the access was allowed, and the memory could not serve it.
	Faulted
)

// Region is one piece of guarded memory.
type Region struct {
	Ref    Ref
	Access Access
	Bytes  []byte
	// Pieces stands for Bytes in a Lent region. No transport is told of such a one.
	Pieces Pieces
	// Reached is set once a peer has shown the token. Until then none has seen the memory.
	Reached bool
	// Lent marks the buffer of a long message, whose token only its receiver is told.
	Lent bool

	// User is the engine's note of whose transport may still hold the memory.
	User any
	// Device belongs to the transport, for what it keeps of a registration.
	Device any

	handle *Handle // nil unless the program holds the region
}

// Len counts r's bytes.
func (r *Region) Len() int { return len(r.Bytes) + r.Pieces.Len() }

// At returns as many of r's bytes from offset on as are contiguous. cursor is for Pieces.At.
func (r *Region) At(offset int, cursor *int) []byte {
	if r.Pieces != nil {
		return r.Pieces.At(offset, cursor)
	}
	return r.Bytes[offset:]
}

// Check tells whether n bytes at off of a region with the given length and
// rights allow an access that needs the right need.
func Check(length uint64, has Access, off, n uint64, need Access) Verdict {
	switch {
	case has&need != need:
		return Denied
	case off > length || n > length-off:
		return OutOfRange
	case need == Atomic && off%WordSize != 0:
		return Misaligned
	}
	return OK
}
