package xdprma

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/region"
)

func plainHeap() *Heap {
	return NewHeap(func(size int) ([]byte, error) { return make([]byte, size), nil })
}

func TestBlocksAreZeroedApartAndAllGivenBack(t *testing.T) {
	type held struct {
		mem  []byte
		free func()
		mark byte
	}
	a, random := plainHeap(), rand.New(rand.NewPCG(1, 2))
	var all []held
	release := func(i int) {
		if h := all[i]; bytes.Count(h.mem, []byte{h.mark}) != len(h.mem) {
			t.Fatal("a block was overwritten")
		}
		all[i].free()
		all = slices.Delete(all, i, i+1)
	}
	for n := range 2000 {
		if len(all) > 0 && random.IntN(5) < 2 {
			release(random.IntN(len(all)))
			continue
		}
		size := 1 + random.IntN(1<<random.IntN(18))
		mem, free, err := a.Alloc(size)
		if err != nil || cap(mem) != size || !region.Aligned(mem) || bytes.Count(mem, []byte{0}) != size {
			t.Fatalf("%d bytes are missing, misaligned or dirty: %v", size, err)
		}
		all = append(all, held{mem, free, byte(n) | 1})
		copy(mem, bytes.Repeat([]byte{byte(n) | 1}, size))
	}
	for len(all) > 0 {
		release(0)
	}
	if len(a.chunks) < 3 || len(a.gaps) != len(a.chunks) || len(a.unopened) > 0 {
		t.Errorf("%d chunks are left with the gaps %v", len(a.chunks), a.gaps)
	}
}

func TestLimitsAreNamed(t *testing.T) {
	a := plainHeap()
	refused := func(size int, words string) {
		t.Helper()
		if _, _, err := a.Alloc(size); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
	refused(MaxBytes, "64 MiB")
	refused(int(^uint(0)>>1), "64 MiB")
	for range region.SharedEntries {
		if _, _, err := a.Alloc(1); err != nil {
			t.Fatal(err)
		}
	}
	refused(1, "2048 regions")
	a.Close()
	refused(1, "closed")
}
