package region

// Piece is one of several buffers of an operation. For an access, Key and Offset
// name its place in the peer's memory.
type Piece struct {
	Buf    []byte
	Key    Key
	Offset int64
	// End is the length of this buffer and of all before it.
	End int
}

// Pieces is memory in parts, which offsets treat as if joined. So is any part of the slice.
type Pieces []Piece

func (ps Pieces) start() int { return ps[0].End - len(ps[0].Buf) }

// Len counts the bytes.
func (ps Pieces) Len() int {
	if len(ps) == 0 {
		return 0
	}
	return ps[len(ps)-1].End - ps.start()
}

// Index finds the piece that holds the byte at offset, or else the last.
func (ps Pieces) Index(offset int) int {
	offset += ps.start()
	low, high := 0, len(ps)-1
	for low < high {
		if middle := (low + high) / 2; ps[middle].End > offset {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low
}

// At returns the bytes from offset to the end of their piece.
func (ps Pieces) At(offset int) []byte {
	p := &ps[ps.Index(offset)]
	return p.Buf[len(p.Buf)-(p.End-ps.start()-offset):]
}

// Gather appends all the bytes to b, under Guard.
func (ps Pieces) Gather(b []byte) (all []byte, v Verdict) {
	v = Guard(func() {
		for i := range ps {
			b = append(b, ps[i].Buf...)
		}
	})
	return b, v
}

// Scatter copies as much of b as fits, under Guard.
func (ps Pieces) Scatter(b []byte) Verdict {
	return Guard(func() {
		for i := 0; i < len(ps) && len(b) > 0; i++ {
			b = b[copy(ps[i].Buf, b):]
		}
	})
}
