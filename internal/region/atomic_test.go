package region

import (
	"bytes"
	"testing"
)

func TestConfinedAtomicsReachOnlyTheirBytes(t *testing.T) {
	const ones = ^uint64(0)
	for start := range WordSize {
		for end := start + 1; end <= 3*WordSize; end++ {
			memory := bytes.Repeat([]byte{0xee}, 4*WordSize)
			words, head, tail := Words(memory[start:end])
			table, r := NewTable([32]byte{}), &Region{Bytes: words, Access: Atomic}
			table.Add(r)
			NewHandle(r, nil).Confine(head, tail)
			for off := 0; off < len(words); off += WordSize {
				word, verdict := table.Resolve(&r.Ref, uint64(off), WordSize, Atomic)
				if verdict != OK {
					t.Fatalf("[%d:%d] at %d: verdict %d", start, end, off, verdict)
				}
				var own uint64
				for i := max(start, off); i < min(end, off+WordSize); i++ {
					own |= 0xff << (8 * (i - off))
				}
				seen := FetchAdd(word, 0)
				swapped := CompareSwap(word, seen, ones)
				added := FetchAdd(word, own&-own) // carries out of the last byte
				if want := 0xeeeeeeeeeeeeeeee & own; seen != want || swapped != want || added != own {
					t.Errorf("[%d:%d] at %d: saw %#x, %#x and %#x", start, end, off, seen, swapped, added)
				}
			}
			want := bytes.Repeat([]byte{0xee}, len(memory))
			if clear(want[start:end]); !bytes.Equal(memory, want) {
				t.Errorf("[%d:%d] left %x", start, end, memory)
			}
		}
	}
}
