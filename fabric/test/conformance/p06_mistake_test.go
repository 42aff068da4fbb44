//go:build linux

package conformance

import (
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// Promise 6: a mistake fails one operation.

// The binary form of a key is kept for good, so a test may edit it.
const keyRightsAt, keyLengthAt, keyTokenAt = 1, 6, 14

func editKey(s *side, key rma.Key, edit func(b []byte)) rma.Key {
	b, err := key.MarshalBinary()
	s.Must(err)
	edit(b)
	s.Must(key.UnmarshalBinary(b))
	return key
}

// forge makes a key claim other rights and another length, so that only the
// region's owner can refuse it.
func forge(s *side, key rma.Key, rights rma.Access, length uint64) rma.Key {
	return editKey(s, key, func(b []byte) {
		b[keyRightsAt] = byte(rights)
		binary.LittleEndian.PutUint64(b[keyLengthAt:], length)
	})
}

// access does one RMA of each kind that needs one of the rights, and returns the errors.
func access(s *side, p *fabric.Peer, key rma.Key, rights rma.Access, off int64, size int) (errs []error) {
	if rights&rma.Write != 0 {
		errs = append(errs, p.Write(s.Ctx, key, off, pattern(99, size)))
	}
	if rights&rma.Read != 0 {
		buf := make([]byte, size)
		errs = append(errs, p.Read(s.Ctx, key, off, buf))
		s.Same("the buffer of a refused read", buf, make([]byte, size))
	}
	if rights&rma.Atomic != 0 {
		_, addErr := p.FetchAdd(s.Ctx, key, off, 1)
		_, swapErr := p.CompareSwap(s.Ctx, key, off, word(pattern(1, 8), 0), 1)
		errs = append(errs, addErr, swapErr)
	}
	return errs
}

const guardedSize = 128 * kib

// playMistakes runs a side whose every attempt on the region "guarded" must
// fail with kind, leave all memory as it was, and leave the peer usable.
func playMistakes(t *testing.T, rights rma.Access, kind error, try func(s *side, p *fabric.Peer, key rma.Key) []error) {
	run(t, func(s *side) {
		target(kib)(s)
		mem := pattern(1, 3*guardedSize)
		copy(mem[guardedSize:], pattern(1, 8)) // what the compare-swap expects
		want := slices.Clone(mem)
		s.Share("guarded", mem[guardedSize:2*guardedSize], rights)
		s.Await("tried")
		s.Same("the memory in and around the region", mem, want)
	}, func(s *side) {
		p := s.Dial()
		for _, err := range try(s, p, s.Key("guarded")) {
			s.Refused(err, kind)
		}
		s.Ping(p)
		useRegion(s, p, s.Key("key"))
		s.Say("tried")
	})
}

func TestP06BadKeyFailsOneOperation(t *testing.T) {
	playMistakes(t, all, rma.ErrBadKey, func(s *side, p *fabric.Peer, key rma.Key) (errs []error) {
		wrongToken := editKey(s, key, func(b []byte) { b[keyTokenAt] ^= 1 })
		unknownRegion := editKey(s, key, func(b []byte) { b[keyLengthAt-1] ^= 0x40 })
		ours := s.Register(make([]byte, guardedSize), all).Key()
		for _, bad := range []rma.Key{wrongToken, unknownRegion, ours, {}} {
			errs = slices.Concat(errs, access(s, p, bad, all, 0, 8), access(s, p, bad, all, 0, guardedSize))
		}
		return errs
	})
}

func TestP06StaleKeyFailsOneOperation(t *testing.T) {
	run(t, func(s *side) {
		mem := make([]byte, 64*kib)
		s.Listen()
		old := s.Share("old", mem, all)
		s.Await("used")
		s.Must(old.Close())
		clear(mem)
		s.Share("new", mem, all) // the same memory, and perhaps the same slot
		s.Await("tried")
		s.Same("the memory", mem, make([]byte, len(mem)))
		s.Say("checked")
	}, func(s *side) {
		p, old := s.Dial(), s.Key("old")
		useRegion(s, p, old)
		s.Say("used")
		fresh := s.Key("new")
		for _, err := range access(s, p, old, all, 0, 64*kib) {
			s.Refused(err, rma.ErrBadKey)
		}
		s.Say("tried")
		s.Await("checked")
		useRegion(s, p, fresh)
	})
}

func TestP06MissingRightFailsOneOperation(t *testing.T) {
	for _, right := range []rma.Access{rma.Read, rma.Write, rma.Atomic} {
		t.Run(right.String(), func(t *testing.T) {
			playMistakes(t, all&^right, rma.ErrDenied, func(s *side, p *fabric.Peer, key rma.Key) []error {
				return slices.Concat(
					access(s, p, key, right, 0, 8),
					access(s, p, forge(s, key, all, guardedSize), right, 0, 8),
					access(s, p, forge(s, key, all, guardedSize), right, 0, guardedSize),
				)
			})
		})
	}
}

func TestP06RangeErrorFailsOneOperation(t *testing.T) {
	playMistakes(t, all, rma.ErrRange, func(s *side, p *fabric.Peer, key rma.Key) (errs []error) {
		for _, key := range []rma.Key{key, forge(s, key, all, math.MaxInt64)} {
			for _, off := range []int64{guardedSize, -8, 1 << 32, math.MaxInt64 - 7, math.MinInt64} {
				errs = append(errs, access(s, p, key, all, off, 8)...)
			}
			// All but the last byte lies within the region, and none of it may move.
			errs = append(errs, access(s, p, key, rma.Read|rma.Write, 1, guardedSize)...)
		}
		return errs
	})
}

func TestP06MisalignedAtomicFailsOneOperation(t *testing.T) {
	playMistakes(t, all, rma.ErrRange, func(s *side, p *fabric.Peer, key rma.Key) (errs []error) {
		for _, off := range []int64{1, 4, 7, 12} {
			errs = append(errs, access(s, p, key, rma.Atomic, off, 8)...)
		}
		return errs
	})
}

func TestP06ShortBufferReportsTheTrueLength(t *testing.T) {
	lengths := []int{11, 16 * kib, 16*kib + 1, mib}
	run(t, func(s *side) {
		p := s.Accept()
		for _, room := range []int{0, 10} {
			for _, n := range lengths {
				buf := make([]byte, 64)
				m, err := s.E.Recv(s.Ctx, anything, buf[:room])
				s.Fails(err, fabric.ErrTruncated, strconv.Itoa(n))
				multiproc.Equal(s, "the length", m.Len, n)
				multiproc.Equal(s, "the sender", m.From, p)
				s.Same("the buffer and what follows it", buf, append(pattern(n, room), make([]byte, 64-room)...))
			}
		}
		s.Expect(anything, []byte("the next message"))
	}, func(s *side) {
		p := s.Dial()
		for _, n := range slices.Repeat(lengths, 2) {
			s.Send(p, 0, pattern(n, n))
		}
		s.Send(p, 0, []byte("the next message"))
	})
}

func TestP06MistakeSparesTheRestOfItsBatch(t *testing.T) {
	const count, slot = 40, 4 * kib
	run(t, target(count*slot), func(s *side) {
		p, good := s.Dial(), s.Key("key")
		bad := editKey(s, good, func(b []byte) { b[keyTokenAt] ^= 1 })
		var ops []fabric.Op
		want := pattern(1, count*slot)
		for i := range count {
			op := fabric.Op{Kind: fabric.OpWrite, ID: uint64(i), Peer: p, Key: good, Offset: int64(i * slot), Buf: slices.Clone(want[i*slot:][:slot])}
			if i%3 == 1 {
				op.Key = bad
				clear(want[i*slot:][:slot])
			}
			ops = append(ops, op)
		}
		s.Q.Post(ops...)
		for _, c := range s.Take(count) {
			if c.ID%3 == 1 {
				s.Refused(c.Err, rma.ErrBadKey)
			} else {
				s.Must(c.Err)
			}
		}
		got := make([]byte, len(want))
		s.Must(p.Read(s.Ctx, good, 0, got))
		s.Same("the region", got, want)
	})
}
