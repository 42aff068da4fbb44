//go:build ofi && linux && cgo

package ofi

import (
	"errors"
	"math/bits"
	"slices"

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
	provider *provider // nil if it needs no registration
	// later runs a slow call on the worker. It is nil if the pool may grow at once.
	later     func(slow, then func())
	growing   [slotClasses]bool
	failed    [slotClasses]error // for the next take
	free      [slotClasses][]*slot
	byContext map[uintptr]*slot
	slabs     []slab
	used      int // bytes
}

type slab struct {
	mem   []byte
	unmap func()
	registration
}

func classOf(size int) int { return (bits.Len(uint(max(size-1, 0)/smallestSlot)) + 1) / 2 }

// take returns a slot with room for size bytes and slotSlack more, or nil while the pool grows.
func (p *slots) take(size int) (*slot, error) {
	class := classOf(size)
	if len(p.free[class]) == 0 && !p.growing[class] && p.failed[class] == nil {
		p.grow(class)
	}
	if len(p.free[class]) == 0 {
		err := p.failed[class]
		p.failed[class] = nil
		return nil, err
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

func (p *slots) grow(class int) {
	size := smallestSlot << (2 * class)
	stride, count := contextSize+size+slotSlack, min(slabSize/size, 256)
	var made slab
	var err error
	slow := func() { made, err = p.newSlab(stride * count) }
	add := func() {
		if p.growing[class], p.failed[class] = false, err; err != nil {
			return
		}
		p.slabs = append(p.slabs, made)
		for mem := range slices.Chunk(made.mem, stride) {
			s := &slot{context: addressOf(mem), data: mem[contextSize:], desc: made.desc, class: class}
			p.byContext[s.context] = s
			p.free[class] = append(p.free[class], s)
		}
	}
	if p.growing[class] = true; p.later != nil {
		p.later(slow, add)
	} else {
		slow()
		add()
	}
}

// newSlab needs no lock.
func (p *slots) newSlab(size int) (s slab, err error) {
	if s.mem, s.unmap, err = rdma.Map(size); err != nil || p.provider == nil {
		return s, err
	}
	if s.registration, err = p.provider.register(addressOf(s.mem), size, 0); err != nil {
		s.unmap()
	}
	return s, err
}

// close follows provider.stop.
func (p *slots) close() (err error) {
	for _, s := range p.slabs {
		err = errors.Join(err, s.close())
		s.unmap()
	}
	return err
}
