//go:build provider

package provider

// xfab has fetch-add and compare-swap, on aligned 64-bit words. Every other atomic
// is a compare-swap of the word that holds the value, repeated until it finds what
// it expected. So all widths are atomic against each other, on every path.

import (
	"fmt"
	"slices"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

const wordSize = 8

// An Atomic is an operation on one integer of Size bytes.
type Atomic struct {
	Operand, Compare uint64
	Op               fi.Op
	Size             uint8
	Signed           bool

	shift   uint8 // of the value in its word, in bits
	repeats bool
}

// A seenWord is what a remote word last held, and so the best guess of what it holds.
type seenWord struct {
	key    uint64
	offset int64
	value  uint64
}

func (a *Atomic) mask() uint64 { return ^uint64(0) >> (64 - 8*a.Size) }

func (a *Atomic) less(x, y uint64) bool {
	if unused := 64 - 8*a.Size; a.Signed {
		return int64(x<<unused) < int64(y<<unused)
	}
	return x < y
}

func choose(condition bool, yes, no uint64) uint64 {
	if condition {
		return yes
	}
	return no
}

// apply returns what the operation makes of the value v.
func (a *Atomic) apply(v uint64) uint64 {
	x := a.Operand
	switch a.Op {
	case fi.OpMin:
		return choose(a.less(x, v), x, v)
	case fi.OpMax:
		return choose(a.less(v, x), x, v)
	case fi.OpSum:
		return v + x
	case fi.OpProd:
		return v * x
	case fi.OpLogicalOr:
		return choose(v != 0 || x != 0, 1, 0)
	case fi.OpLogicalAnd:
		return choose(v != 0 && x != 0, 1, 0)
	case fi.OpLogicalXor:
		return choose((v != 0) != (x != 0), 1, 0)
	case fi.OpOr:
		return v | x
	case fi.OpAnd:
		return v & x
	case fi.OpXor:
		return v ^ x
	case fi.OpWrite:
		return x
	case fi.OpSwapEQ:
		return choose(a.Compare == v, x, v)
	case fi.OpSwapNE:
		return choose(a.Compare != v, x, v)
	case fi.OpSwapLE:
		return choose(!a.less(v, a.Compare), x, v)
	case fi.OpSwapLT:
		return choose(a.less(a.Compare, v), x, v)
	case fi.OpSwapGE:
		return choose(!a.less(a.Compare, v), x, v)
	case fi.OpSwapGT:
		return choose(a.less(v, a.Compare), x, v)
	case fi.OpSwapMasked:
		return x&a.Compare | v&^a.Compare
	default:
		return v
	}
}

// applyToWord returns what the operation makes of the word that holds its value.
func (a *Atomic) applyToWord(word uint64) uint64 {
	mask := a.mask()
	return word&^(mask<<a.shift) | a.apply(word>>a.shift&mask)&mask<<a.shift
}

// startAtomic turns o.op, which names the value, into the first access to its word.
func (o *operation) startAtomic(remote *directory.Entry) {
	a, op, r := &o.atomic, &o.op, o.route
	offset, size := op.Offset, int64(a.Size)
	inWords := offset + int64(remote.Head)
	op.Kind, op.Key, op.Offset = fabric.OpFetchAdd, remote.Words, inWords&^(wordSize-1)
	a.shift, a.repeats = uint8(inWords&(wordSize-1)*8), false
	switch {
	// These two are posted out of range, so that they fail in their queue as any other bad access does.
	case offset < 0 || offset > remote.Key.Len()-size:
		op.Offset, o.err = -1, fmt.Errorf("xfab: atomic: %w: %d bytes at offset %d lie outside the region of %d bytes", rma.ErrRange, size, offset, remote.Key.Len())
	case inWords%size != 0:
		op.Offset, o.err = -1, fmt.Errorf("xfab: atomic: %w: the %d bytes at offset %d are not aligned in the peer's memory", rma.ErrRange, size, offset)
	case a.Op == fi.OpRead:
		op.Operand = 0
	case a.Op == fi.OpSum && a.shift+8*a.Size == 64: // no neighbour takes the carry
		op.Operand = a.Operand << a.shift
	case a.Op == fi.OpSwapEQ && size == wordSize:
		op.Kind, op.Expect, op.Operand = fabric.OpCompareSwap, a.Compare, a.Operand
	default:
		guess := choose(r.lastWord.key == o.key && r.lastWord.offset == op.Offset, r.lastWord.value, 0)
		op.Kind, op.Expect, op.Operand, a.repeats = fabric.OpCompareSwap, guess, a.applyToWord(guess), true
	}
	if a.repeats || o.endpoint.OrderAtomics {
		r.exclusive = o
	}
}

// continueAtomic takes the word that an access found, and reports whether it has posted another.
func (o *operation) continueAtomic(found uint64) bool {
	a, op := &o.atomic, &o.op
	// If the operation would not change what was found, it is as good as done.
	if next := a.applyToWord(found); !a.repeats || found == op.Expect || next == found {
		o.route.lastWord = seenWord{o.key, op.Offset, next}
		for i := range o.result {
			o.result[i] = byte(found >> a.shift >> (8 * i))
		}
	} else if o.canceled || o.endpoint.closed {
		o.err = errCanceled
	} else {
		op.Expect, op.Operand = found, next
		o.endpoint.channel.add(o, op)
		o.endpoint.channel.flush()
		return true
	}
	return false
}

// endExclusive starts what waited for an atomic. If that failed, it fails those
// that would vouch for it, as a fabric.Queue would have.
func (r *route) endExclusive(err error) {
	if r.exclusive = nil; err != nil {
		r.backlog = slices.DeleteFunc(r.backlog, func(o *operation) bool {
			switch kind := o.op.Kind; {
			case kind == fabric.OpSend && r.endpoint.domain.ownKeys:
				o.fail(errAfterFailedWrite)
			case kind == fabric.OpWriteNotify, o.op.Fence && kind != fabric.OpSend && kind != fabric.OpRead:
				o.fail(err)
			default:
				return false
			}
			return true
		})
	}
	r.advance()
}
