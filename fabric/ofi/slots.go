//go:build ofi && linux && cgo

package ofi

import (
	"errors"
	"math"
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

// slots has a pool for each class.
type slots struct {
	pools     [slotClasses]rdma.Pool[*slot]
	byContext map[uintptr]*slot
	used      int // bytes
}

// open makes the pools. If f is nil, their memory needs no registration, and they no worker.
func (p *slots) open(f *provider, worker *rdma.Worker) {
	p.byContext = map[uintptr]*slot{}
	for class := range p.pools {
		size := smallestSlot << (2 * class)
		stride, pool := contextSize+size+slotSlack, &p.pools[class]
		pool.SlabSize, pool.Limit, pool.Worker = stride*min(slabSize/size, 256), math.MaxInt, worker
		pool.Register = func(slab []byte) (made []*slot, deregister func() error, err error) {
			var r registration
			if f != nil {
				r, err = f.register(addressOf(slab), len(slab), 0)
			}
			for mem := range slices.Chunk(slab, stride) {
				made = append(made, &slot{context: addressOf(mem), data: mem[contextSize:], desc: r.desc, class: class})
			}
			return made, r.close, err
		}
		pool.Grown = func(made []*slot) {
			for _, s := range made {
				p.byContext[s.context] = s
			}
		}
	}
}

func classOf(size int) int { return (bits.Len(uint(max(size-1, 0)/smallestSlot)) + 1) / 2 }

// take returns a slot with room for size bytes and slotSlack more, or nil while the pool grows.
func (p *slots) take(size int) (*slot, error) {
	s, ok, err := p.pools[classOf(size)].Get()
	if ok {
		p.used += len(s.data)
	}
	return s, err
}

func (p *slots) give(s *slot) {
	s.posted, s.link, s.peer, s.transfer, s.probe = false, nil, nil, nil, false
	p.used -= len(s.data)
	p.pools[s.class].Put(s)
}

// close follows provider.stop.
func (p *slots) close() (err error) {
	for class := range p.pools {
		err = errors.Join(err, p.pools[class].Close())
	}
	return err
}
