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

// Seek moves the index i to the piece that holds the byte at offset, or else to the last.
func (ps Pieces) Seek(i, offset int) int {
	offset += ps.start()
	for i > 0 && ps[i-1].End > offset {
		i--
	}
	for i < len(ps)-1 && ps[i].End <= offset {
		i++
	}
	return i
}

// At returns the bytes from offset to the end of their piece, to which it moves the cursor.
func (ps Pieces) At(offset int, cursor *int) []byte {
	*cursor = ps.Seek(*cursor, offset)
	p := &ps[*cursor]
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
