//go:build verbs && linux && cgo

package verbs

import (
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// The sizes of buffers, in whole cache lines. largeSize is also the longest
// packet, so it is part of the protocol.
const (
	smallSize = 256
	largeSize = 16<<10 + 256
	_         = uint(largeSize - prefixSize - rdma.MaxFrame)
)

// buffer is registered memory that no peer can address.
type buffer struct {
	bytes []byte
	key   uint32
}

// describe makes the first n bytes the buffer of w.
func (b buffer) describe(w *ibv.Work, n int) {
	w.Addr, w.Length, w.LocalKey = ibv.Address(b.bytes), uint32(n), b.key
}

type pool = rdma.Pool[buffer]

// newPool returns a pool with its first slab, of count buffers. It needs no lock.
func (a *adapter) newPool(size, count, limit int) (pool, error) {
	p := pool{SlabSize: size * count, Limit: limit, Worker: a.device.worker}
	p.Register = func(slab []byte) (buffers []buffer, deregister func() error, err error) {
		memory, err := register(a.domain, slab, ibv.LocalWrite)
		if err != nil {
			return nil, nil, explainRegister(len(slab), err)
		}
		for bytes := range slices.Chunk(slab, size) {
			buffers = append(buffers, buffer{bytes, memory.LocalKey})
		}
		return buffers, func() error { memory.Close(); return nil }, nil
	}
	err := p.Grow()
	p.Grown = func([]buffer) { a.wakeWaiters() }
	return p, err
}
