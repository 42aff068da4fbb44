package bench

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// A pattern is an endless, seeded stream of bytes that does not repeat. Each
// operation carries its own stretch of it, so the receiver notices bytes that
// are wrong, stale or out of place.
type pattern struct {
	seed    uint64
	scratch [4096]byte
}

// stretch returns up to limit bytes from position pos. They last until the next call.
func (p *pattern) stretch(pos uint64, limit int) []byte {
	skip := int(pos % wordSize)
	end := min(skip+limit, len(p.scratch))
	for i, n := 0, p.seed+pos/wordSize; i < end; i, n = i+wordSize, n+1 {
		word := n * 0x9e3779b97f4a7c15
		binary.LittleEndian.PutUint64(p.scratch[i:], word^word>>32)
	}
	return p.scratch[skip:end]
}

func (p *pattern) fill(buf []byte, pos uint64) {
	for done := 0; done < len(buf); {
		done += copy(buf[done:], p.stretch(pos+uint64(done), len(buf)-done))
	}
}

func (p *pattern) check(buf []byte, pos uint64) error {
	for done := 0; done < len(buf); {
		want := p.stretch(pos+uint64(done), len(buf)-done)
		if got := buf[done : done+len(want)]; !bytes.Equal(got, want) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			return mismatch("byte %d of %d is %#02x, not %#02x", done+i, len(buf), got[i], want[i])
		}
		done += len(want)
	}
	return nil
}

var errMismatch = errors.New("verification failed")

func mismatch(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errMismatch, fmt.Sprintf(format, args...))
}
