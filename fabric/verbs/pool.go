//go:build verbs && linux && cgo

package verbs

import (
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

// buffer is a piece of a block.
type buffer struct {
	bytes []byte
	key   uint32
}

// describe makes the first n bytes the buffer of w.
func (b buffer) describe(w *ibv.Work, n int) {
	w.Addr, w.Length, w.LocalKey = ibv.Address(b.bytes), uint32(n), b.key
}

// block is registered memory outside Go's heap, which no peer can address.
type block struct {
	bytes  []byte
	memory *ibv.Memory
	unmap  func()
}

func newBlock(domain *ibv.Domain, size int) (block, error) {
	bytes, unmap, err := rdma.Map(size)
	if err != nil {
		return block{}, err
	}
	memory, err := register(domain, bytes, ibv.LocalWrite)
	if err != nil {
		unmap()
		return block{}, explainRegister(size, err)
	}
	return block{bytes, memory, unmap}, nil
}

func (b block) cut(index, size int) buffer {
	return buffer{b.bytes[index*size:][:size], b.memory.LocalKey}
}

func (b block) close() {
	if b.memory != nil {
		b.memory.Close()
		b.unmap()
	}
}

// pool has buffers of one size. It starts with one block and grows on demand.
type pool struct {
	adapter              *adapter
	growing              bool
	bufferSize, perBlock int
	size, limit          int // in bytes
	blocks               []block
	free                 []buffer
}

func (p *pool) open(a *adapter, bufferSize, perBlock, limit int) error {
	*p = pool{adapter: a, bufferSize: bufferSize, perBlock: perBlock, limit: limit}
	b, err := newBlock(a.domain, perBlock*bufferSize)
	if err == nil {
		p.add(b)
	}
	return err
}

// grow has the worker make a block. If that fails, links wait for the buffers in use.
func (p *pool) grow() {
	a, size := p.adapter, p.perBlock*p.bufferSize
	if p.growing || p.size+size > p.limit {
		return
	}
	var b block
	var err error
	p.growing = true
	a.device.worker.Do(func() { b, err = newBlock(a.domain, size) }, func() {
		if p.growing = false; err == nil {
			p.add(b)
			a.wakeWaiters()
		}
	})
}

func (p *pool) add(b block) {
	p.blocks, p.size = append(p.blocks, b), p.size+len(b.bytes)
	for i := range p.perBlock {
		p.free = append(p.free, b.cut(i, p.bufferSize))
	}
}

// get fails while all buffers are in use.
func (p *pool) get() (buffer, bool) {
	if len(p.free) == 0 {
		p.grow()
		return buffer{}, false
	}
	b := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return b, true
}

func (p *pool) put(b buffer) { p.free = append(p.free, b) }

func (p *pool) close() {
	for _, b := range p.blocks {
		b.close()
	}
}
