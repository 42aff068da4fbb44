//go:build linux

package conformance

import (
	"bytes"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 10: regions are guarded.

func TestP10OffsetsStartAtZero(t *testing.T) {
	const start, size = 4093, 70_001 // aligned to nothing
	run(t, func(s *side) {
		mem := pattern(1, start+size+100)
		want := slices.Clone(mem)
		s.Listen()
		s.Share("key", mem[start:start+size], rma.Read|rma.Write)
		s.Await("written")
		want[start], want[start+size-1] = 'a', 'z'
		s.Same("the memory in and around the region", mem, want)
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		multiproc.Equal(s, "the key's length", key.Len(), size)
		want := pattern(1, start+size)[start:]
		for _, piece := range [][2]int{{0, size}, {0, 1}, {1, 2}, {3, 5}, {2, 4099}, {size - 1, 1}, {size, 0}} {
			off, n := piece[0], piece[1]
			buf := make([]byte, n+2)
			s.Must(p.Read(s.Ctx, key, int64(off), buf[1:n+1]))
			s.Same("the buffer and its neighbours", buf, slices.Concat([]byte{0}, want[off:off+n], []byte{0}))
		}
		s.Must(p.Write(s.Ctx, key, 0, []byte{'a'}))
		s.Must(p.Write(s.Ctx, key, size-1, []byte{'z'}))
		s.Say("written")
	})
}

func TestP10AtomicsAreLittleEndianWords(t *testing.T) {
	run(t, func(s *side) {
		mem := make([]byte, 32)
		copy(mem[8:], "\xff\xff\xff\xff\x00\x00\x00\x01\x01")
		s.Listen()
		s.Share("key", mem, rma.Atomic)
		s.Await("changed")
		s.Same("the region", mem, []byte("\xff\xff\xff\xff\xff\xff\xff\xff"+"\x00\x00\x00\x00\x01\x00\x00\x01"+
			"\x01\x02\x03\x04\x05\x06\x07\x08"+"\x00\x00\x00\x00\x00\x00\x00\x00"))
		_, err := s.E.Register(mem[1:], rma.Atomic)
		if err == nil {
			s.Error("a misaligned region was opened to atomics")
		}
	}, func(s *side) {
		p, key := s.Dial(), s.Key("key")
		multiproc.Equal(s, "the first word", s.FetchAdd(p, key, 0, math.MaxUint64), 0)
		multiproc.Equal(s, "the second word", s.FetchAdd(p, key, 8, 1), 0x01000000_ffffffff)
		for _, expect := range []uint64{2, 1} { // a miss, then a hit
			old, err := p.CompareSwap(s.Ctx, key, 16, expect, 0x08070605_04030200|expect)
			s.Must(err)
			multiproc.Equal(s, "the third word", old, 1)
		}
		s.Say("changed")
	})
}

func TestP10AtomicsOfSeveralPeersAreAtomic(t *testing.T) {
	adder := func(s *side) {
		p, key := s.Dial(), s.Key("key")
		var found []uint64
		for _, c := range s.Do(slices.Repeat([]fabric.Op{{Kind: fabric.OpFetchAdd, Peer: p, Key: key, Operand: 1}}, s.Count(2000))...) {
			found = append(found, c.Value)
		}
		s.Say(multiproc.Name("found", s.Index), found)
	}
	run(t, func(s *side) {
		s.Listen()
		r, err := s.E.Alloc(8, rma.Atomic)
		s.Must(err)
		s.Say("key", r.Key())
		var found []uint64
		// Where the back end says so, the owner may join in.
		for counter := (*atomic.Uint64)(unsafe.Pointer(&r.Bytes()[0])); s.E.Limits().CoherentAtomics && !s.Heard("found 1") && s.Ctx.Err() == nil; {
			found = append(found, counter.Add(1)-1)
			time.Sleep(time.Microsecond)
		}
		found = slices.Concat(found, multiproc.Hear[[]uint64](s, "found 1"), multiproc.Hear[[]uint64](s, "found 2"))
		slices.Sort(found)
		for i, value := range found {
			multiproc.Equal(s, "a value fetched", value, uint64(i))
		}
		multiproc.Equal(s, "the counter", word(r.Bytes(), 0), uint64(len(found)))
	}, adder, adder)
}

func TestP10KeyHoldsARandomToken(t *testing.T) {
	playMistakes(t, all, rma.ErrBadKey, func(s *side, p *fabric.Peer, key rma.Key) (errs []error) {
		// Each of the 128 bits is checked, even once the right key has been used...
		s.Must(p.Read(s.Ctx, key, 0, make([]byte, 8)))
		for bit := range 128 {
			errs = append(errs, p.Write(s.Ctx, editKey(s, key, func(b []byte) { b[keyTokenAt+bit/8] ^= 1 << (bit % 8) }), 0, []byte{0}))
		}
		// ...and takes both values among a hundred keys, but for a chance of 2 in 10^28.
		var ones, zeros [16]byte
		for range 100 {
			r := s.Register(make([]byte, 8), all)
			editKey(s, r.Key(), func(b []byte) {
				for i, v := range b[keyTokenAt:] {
					ones[i], zeros[i] = ones[i]|v, zeros[i]|^v
				}
			})
			s.Must(r.Close())
		}
		s.Same("the bits that were ever 1, then ever 0", append(ones[:], zeros[:]...), bytes.Repeat([]byte{0xff}, 32))
		return errs
	})
}

func TestP10NoPeerTouchesAClosedRegion(t *testing.T) {
	run(t, func(s *side) {
		target(kib)(s)
		mem := make([]byte, 256*kib)
		r := s.Share("hammered", mem, all)
		s.Await("hammering")
		s.Must(r.Close())
		staysClear(s, mem)
	}, func(s *side) {
		p := s.Dial()
		s.Fails(hammer(s, p, s.Key("hammered")), rma.ErrBadKey)
		s.Say("stopped")
		useRegion(s, p, s.Key("key"))
	})
}

func TestP10RegionCloseOutlastsNoSilentPeer(t *testing.T) {
	run(t, func(s *side) {
		timeout := s.ShortTimeout()
		mem := make([]byte, 256*kib)
		s.Listen()
		r := s.Share("key", mem, all)
		s.Await("hammering")
		s.Pause(1)
		s.Within(timeout, "closing the region", func() { s.Must(r.Close()) })
		clear(mem)
		s.Resume(1)
		s.Await("stopped")
		s.Same("the memory", mem, make([]byte, len(mem)))
	}, func(s *side) {
		s.ShortTimeout()
		s.Log(hammer(s, s.Dial(), s.Key("key")))
		s.Say("stopped")
	})
}

func TestP10AnyMemoryCanBeARegion(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		mapped, err := syscall.Mmap(-1, 0, mib, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_SHARED)
		s.Must(err)
		s.Share("mapped", mapped, all)
		s.Share("heap", make([]byte, mib), all) // only the region keeps it alive
		r, err := s.E.Alloc(mib, all)
		s.Must(err)
		s.Same("allocated memory", r.Bytes(), make([]byte, mib))
		runtime.GC()
		s.Say("allocated", r.Key())
	}, func(s *side) {
		p := s.Dial()
		for _, name := range []string{"allocated", "mapped", "heap"} {
			useRegion(s, p, s.Key(name))
		}
	})
}

func TestP10AllocatedMemoryOutlivesItsEndpoint(t *testing.T) {
	run(t, func(s *side) {
		s.Listen()
		r, err := s.E.Alloc(64*kib, all)
		s.Must(err)
		mem := r.Bytes()
		copy(mem, pattern(1, len(mem)))
		s.Close()
		runtime.GC()
		s.Same("the memory", mem, pattern(1, len(mem)))
		clear(mem)
	})
}
