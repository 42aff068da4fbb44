// Package xdprma keeps the memory from which an XDP program answers small reads
// and atomics while the process sleeps or is stopped.
//
// That memory is a few chunks which both have mapped. The first starts with the
// table of open regions, which the process writes without a system call. The rest
// is a heap. Which sessions may reach it is in bpf.SessionTable.
package xdprma

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/internal/region"
)

const (
	// MaxBytes bounds an endpoint's chunks together.
	MaxBytes = 64 << 20
	// chunkUnit divides every chunk's size. Each chunk but the last doubles the
	// total at least, so there are at most 7.
	chunkUnit = 1 << 20
	// blockUnit keeps regions out of each other's cache lines.
	blockUnit = 64
)

var errClosed = errors.New("the endpoint is closed")

// Heap is an endpoint's shared memory. Alloc and Close may be called at any
// time, and all else under the endpoint's lock.
type Heap struct {
	grow   func(size int) ([]byte, error)
	tables atomic.Pointer[tables]

	// allocating is held through an Alloc, which can be slow. It guards total and closed.
	allocating sync.Mutex
	total      int
	closed     bool

	mu     sync.Mutex // never held for long
	chunks [][]byte
	// gaps are the free spans, in order, and no two touch.
	gaps []span
	// unopened holds, by their first byte, the blocks that are not regions yet.
	unopened map[*byte]block
	// entries counts the region entries ever used, and spare lists the free ones among them.
	entries uint32
	spare   []uint32
}

type span struct{ chunk, start, size int }

// block is an allocation, with its entry in the table of regions.
type block struct {
	span
	entry uint32
}

// NewHeap returns a heap that gets its zeroed chunks from grow, when it needs them.
func NewHeap(grow func(size int) ([]byte, error)) *Heap {
	return &Heap{grow: grow, unopened: map[*byte]block{}}
}

// Alloc returns size zeroed bytes, at least one, and the function that frees them.
func (h *Heap) Alloc(size int) (mem []byte, free func(), err error) {
	h.allocating.Lock()
	defer h.allocating.Unlock()
	if h.closed {
		return nil, nil, errClosed
	}
	var b block
	for mem == nil {
		if mem, b, err = h.take(size); err == nil && mem == nil {
			err = h.addChunk(size)
		}
		if err != nil {
			return nil, nil, err
		}
	}
	clear(mem)
	return mem, func() { h.giveBack(mem, b) }, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// take cuts a block from the first gap that holds it, if there is one.
func (h *Heap) take(size int) ([]byte, block, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.spare) == 0 {
		if h.entries == region.SharedEntries {
			return nil, block{}, fmt.Errorf("the limit of %d regions in shared memory is reached: allocate fewer and larger ones", h.entries)
		}
		h.spare = append(h.spare, h.entries)
		h.entries++
	}
	i := slices.IndexFunc(h.gaps, func(gap span) bool { return gap.size >= size })
	if i < 0 {
		return nil, block{}, nil
	}
	gap, last := &h.gaps[i], len(h.spare)-1
	b := block{span{gap.chunk, gap.start, roundUp(size, blockUnit)}, h.spare[last]}
	h.spare = h.spare[:last]
	if gap.start, gap.size = gap.start+b.size, gap.size-b.size; gap.size == 0 {
		h.gaps = slices.Delete(h.gaps, i, i+1)
	}
	mem := h.chunks[b.chunk][b.start:][:size:size]
	h.unopened[&mem[0]] = b
	return mem, b, nil
}

func (h *Heap) addChunk(need int) error {
	start, left := 0, MaxBytes-h.total
	if h.total == 0 {
		start = tablesSize
	}
	if need > left-start {
		return fmt.Errorf("it does not fit in an endpoint's %d MiB of shared memory", MaxBytes>>20)
	}
	size := min(max(roundUp(start+need, chunkUnit), h.total), left)
	chunk, err := h.grow(size)
	if err != nil {
		return err
	}
	if h.total += size; start > 0 {
		h.tables.Store(tablesAt(chunk))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.gaps = append(h.gaps, span{len(h.chunks), start, size - start})
	h.chunks = append(h.chunks, chunk)
	return nil
}

// giveBack does not touch the memory, which is gone after Close.
func (h *Heap) giveBack(mem []byte, b block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.unopened, &mem[0])
	h.spare = append(h.spare, b.entry)
	i := 0
	for i < len(h.gaps) && (h.gaps[i].chunk < b.chunk || h.gaps[i].chunk == b.chunk && h.gaps[i].start < b.start) {
		i++
	}
	h.gaps = slices.Insert(h.gaps, i, b.span)
	h.join(i)
	h.join(i - 1)
}

// join merges gap i with the next, if they touch.
func (h *Heap) join(i int) {
	if i < 0 || i+1 >= len(h.gaps) {
		return
	}
	if gap, next := &h.gaps[i], h.gaps[i+1]; gap.chunk == next.chunk && gap.start+gap.size == next.start {
		gap.size += next.size
		h.gaps = slices.Delete(h.gaps, i+1, i+2)
	}
}

// Close waits for an Alloc that is under way. The chunks may then be unmapped.
func (h *Heap) Close() {
	h.allocating.Lock()
	defer h.allocating.Unlock()
	h.closed = true
	h.tables.Store(nil)
}
