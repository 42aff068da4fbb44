//go:build ofi && linux && cgo

package ofi

import (
	"errors"
	"math/bits"

	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

// The provider works only in slots, never in a caller's buffer. An operation
// on a shared endpoint cannot be taken back, yet one to a lost peer must end in
// time: so it is the slot that is left behind. Slots are also registered once,
// and aligned, as some providers require.

const (
	// Each class of slot is four times the one before.
	smallestSlot = 256
	slotClasses  = 6
	maxTransfer  = smallestSlot << (2 * (slotClasses - 1))
	// slotSlack lets a read be widened to aligned ends.
	slotSlack = 64
	slabSize  = 512 << 10
)

// slot is the memory of one operation.
type slot struct {
	context uintptr // what the provider knows the operation by
	data    []byte
	desc    uintptr
	class   int

	// These are set while the provider has the slot.
	posted   bool
	link     *link // nil for a receive
	peer     *address
	transfer *rdma.Transfer // nil for a packet
	skip     int            // bytes by which a read was widened in front
	probe    bool           // its failure says nothing of the link
	index    int            // in link.posted
}

// slots is a pool that grows by slabs and does not shrink.
type slots struct {
	provider  *provider
	free      [slotClasses][]*slot
	byContext map[uintptr]*slot
	slabs     []slab
	used      int // bytes
}

type slab struct {
	unmap func()
	registration
}

func classOf(size int) int { return (bits.Len(uint(max(size-1, 0)/smallestSlot)) + 1) / 2 }

// take returns a slot with room for size bytes and slotSlack more.
func (p *slots) take(size int) (*slot, error) {
	class := classOf(size)
	if len(p.free[class]) == 0 {
		if err := p.grow(class); err != nil {
			return nil, err
		}
	}
	free := p.free[class]
	s := free[len(free)-1]
	p.free[class] = free[:len(free)-1]
	p.used += len(s.data)
	return s, nil
}

func (p *slots) give(s *slot) {
	s.posted, s.link, s.peer, s.transfer, s.probe = false, nil, nil, nil, false
	p.used -= len(s.data)
	p.free[s.class] = append(p.free[s.class], s)
}

func (p *slots) grow(class int) error {
	size := smallestSlot << (2 * class)
	stride, count := contextSize+size+slotSlack, min(slabSize/size, 256)
	mem, unmap, err := rdma.Map(stride * count)
	if err != nil {
		return err
	}
	r, err := p.provider.register(addressOf(mem), len(mem), 0)
	if err != nil {
		unmap()
		return err
	}
	p.slabs = append(p.slabs, slab{unmap, r})
	for ; len(mem) > 0; mem = mem[stride:] {
		s := &slot{context: addressOf(mem), data: mem[contextSize:stride:stride], desc: r.desc, class: class}
		p.byContext[s.context] = s
		p.free[class] = append(p.free[class], s)
	}
	return nil
}

// close follows provider.stop.
func (p *slots) close() (err error) {
	for _, s := range p.slabs {
		err = errors.Join(err, s.close())
		s.unmap()
	}
	return err
}
