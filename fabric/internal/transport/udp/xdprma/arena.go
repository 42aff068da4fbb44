// Package xdprma keeps the memory from which an XDP program answers small reads
// and atomics while the process sleeps or is stopped.
//
// That memory is a few chunks which both have mapped. The first starts with two
// tables, which the process writes without a system call: the regions that are
// open, and a seat for each session that may reach them. The rest is a heap.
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

// Arena is an endpoint's shared memory. Alloc and Close may be called at any
// time, and all else under the endpoint's lock.
type Arena struct {
	grow func(size int) ([]byte, error)
	// epoch is what the program's clock reads at the mono.Time zero.
	epoch  int64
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

// NewArena returns an arena that gets its zeroed chunks from grow, when it needs them.
func NewArena(grow func(size int) ([]byte, error), epoch int64) *Arena {
	return &Arena{grow: grow, epoch: epoch, unopened: map[*byte]block{}}
}

// Alloc returns size zeroed bytes, at least one, and the function that frees them.
func (a *Arena) Alloc(size int) (mem []byte, free func(), err error) {
	a.allocating.Lock()
	defer a.allocating.Unlock()
	if a.closed {
		return nil, nil, errClosed
	}
	var b block
	for mem == nil {
		if mem, b, err = a.take(size); err == nil && mem == nil {
			err = a.addChunk(size)
		}
		if err != nil {
			return nil, nil, err
		}
	}
	clear(mem)
	return mem, func() { a.giveBack(mem, b) }, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// take cuts a block from the first gap that holds it, if there is one.
func (a *Arena) take(size int) ([]byte, block, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.spare) == 0 {
		if a.entries == region.SharedEntries {
			return nil, block{}, fmt.Errorf("the limit of %d regions in shared memory is reached: allocate fewer and larger ones", a.entries)
		}
		a.spare = append(a.spare, a.entries)
		a.entries++
	}
	i := slices.IndexFunc(a.gaps, func(gap span) bool { return gap.size >= size })
	if i < 0 {
		return nil, block{}, nil
	}
	gap, last := &a.gaps[i], len(a.spare)-1
	b := block{span{gap.chunk, gap.start, roundUp(size, blockUnit)}, a.spare[last]}
	a.spare = a.spare[:last]
	if gap.start, gap.size = gap.start+b.size, gap.size-b.size; gap.size == 0 {
		a.gaps = slices.Delete(a.gaps, i, i+1)
	}
	mem := a.chunks[b.chunk][b.start:][:size:size]
	a.unopened[&mem[0]] = b
	return mem, b, nil
}

func (a *Arena) addChunk(need int) error {
	start, left := 0, MaxBytes-a.total
	if a.total == 0 {
		start = tablesSize
	}
	if need > left-start {
		return fmt.Errorf("it does not fit in an endpoint's %d MiB of shared memory", MaxBytes>>20)
	}
	size := min(max(roundUp(start+need, chunkUnit), a.total), left)
	chunk, err := a.grow(size)
	if err != nil {
		return err
	}
	if a.total += size; start > 0 {
		a.tables.Store(tablesAt(chunk))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.gaps = append(a.gaps, span{len(a.chunks), start, size - start})
	a.chunks = append(a.chunks, chunk)
	return nil
}

// giveBack does not touch the memory, which is gone after Close.
func (a *Arena) giveBack(mem []byte, b block) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.unopened, &mem[0])
	a.spare = append(a.spare, b.entry)
	i := 0
	for i < len(a.gaps) && (a.gaps[i].chunk < b.chunk || a.gaps[i].chunk == b.chunk && a.gaps[i].start < b.start) {
		i++
	}
	a.gaps = slices.Insert(a.gaps, i, b.span)
	a.join(i)
	a.join(i - 1)
}

// join merges gap i with the next, if they touch.
func (a *Arena) join(i int) {
	if i < 0 || i+1 >= len(a.gaps) {
		return
	}
	if gap, next := &a.gaps[i], a.gaps[i+1]; gap.chunk == next.chunk && gap.start+gap.size == next.start {
		gap.size += next.size
		a.gaps = slices.Delete(a.gaps, i+1, i+2)
	}
}

// Close waits for an Alloc that is under way. The chunks may then be unmapped.
func (a *Arena) Close() {
	a.allocating.Lock()
	defer a.allocating.Unlock()
	a.closed = true
	a.tables.Store(nil)
}
