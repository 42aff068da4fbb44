package session

import "math/bits"

// buffer is a sliding, contiguous part of a stream, charged to the Host's budget.
type buffer struct {
	bytes []byte // those from head on are live
	head  int
}

const minBuffer = 2 << 10

func (b *buffer) live() []byte { return b.bytes[b.head:] }

func (b *buffer) len() int { return len(b.bytes) - b.head }

// discard drops the first n live bytes.
func (b *buffer) discard(n int) {
	if b.head += n; b.head == len(b.bytes) {
		b.bytes, b.head = b.bytes[:0], 0
	}
}

// reserve makes room to append n bytes. Unless forced, it fails where that
// would pass the budget.
func (b *buffer) reserve(h *Host, n int, force bool) bool {
	return len(b.bytes)+n <= cap(b.bytes) || b.makeRoom(h, n, force)
}

// append adds p, whatever the budget.
func (b *buffer) append(h *Host, p []byte) {
	b.reserve(h, len(p), true)
	b.bytes = append(b.bytes, p...)
}

func (b *buffer) makeRoom(h *Host, n int, force bool) bool {
	// Sliding only what fills at most half keeps its cost below one copy a byte.
	need := b.len() + n
	size := max(minBuffer, cap(b.bytes), 1<<bits.Len(uint(b.len()+need-1)))
	if size > cap(b.bytes) && h.Buffered+size-cap(b.bytes) > h.Budget {
		if !force {
			return false
		}
		size = max(cap(b.bytes), minBuffer, need+need/4)
	}
	moved := b.bytes[:0]
	if size > cap(b.bytes) {
		h.Buffered += size - cap(b.bytes)
		moved = make([]byte, 0, size)
	}
	moved = append(moved, b.live()...)
	b.bytes, b.head = moved, 0
	return true
}

// trim frees an empty buffer.
func (b *buffer) trim(h *Host) {
	if b.len() == 0 {
		b.free(h)
	}
}

func (b *buffer) free(h *Host) {
	h.Buffered -= cap(b.bytes)
	*b = buffer{}
}
