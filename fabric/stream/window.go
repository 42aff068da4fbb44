package stream

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

const (
	// windowBytes bounds the buffers of one direction of a connection, at either end.
	windowBytes = 8 << 20
	// sharedBytes bounds those of the whole process, beyond one piece for each direction.
	sharedBytes = 256 << 20
	minBuffer   = 1 << 10
)

var (
	// pools holds the free buffers, by the logarithm of their size.
	pools    [32]sync.Pool
	buffered atomic.Int64
)

// sizeClass returns the logarithm of the buffer that takes n bytes.
func sizeClass(n int) int { return bits.Len(uint(max(n, minBuffer) - 1)) }

func getBuffer(n int) *[]byte {
	if buf, ok := pools[sizeClass(n)].Get().(*[]byte); ok {
		return buf
	}
	buf := make([]byte, 1<<sizeClass(n))
	return &buf
}

func putBuffer(buf *[]byte) {
	if buf != nil {
		pools[sizeClass(len(*buf))].Put(buf)
	}
}

// A slot is a piece in a window.
type slot struct {
	tag  uint64
	data []byte
	// buffer holds data. It is nil while that is the caller's of Write.
	buffer *[]byte
	// posted is when a writer made it, since epoch.
	posted time.Duration
	done   bool
	err    error
}

// A window is the pieces under way in one direction, oldest first. An operation's ID is its piece's number.
type window struct {
	queue *fabric.Queue
	slots []slot
	first uint64 // the number of slots[0]
	bytes int
	// ready holds operations to post together, as they then share a packet.
	ready []fabric.Op
	ended [16]fabric.Completion
}

// hasRoom tells whether the window may take another piece.
func (w *window) hasRoom() bool {
	return w.bytes == 0 || w.bytes+maxLongPiece <= windowBytes && buffered.Load() < sharedBytes
}

// push adds a piece, and returns its number.
func (w *window) push(s slot) uint64 {
	w.count(1 << sizeClass(len(s.data)))
	w.slots = append(w.slots, s)
	return w.first + uint64(len(w.slots)) - 1
}

// pop frees the oldest piece.
func (w *window) pop() {
	w.count(-1 << sizeClass(len(w.slots[0].data)))
	putBuffer(w.slots[0].buffer)
	w.slots[0] = slot{}
	w.slots, w.first = w.slots[1:], w.first+1
}

func (w *window) count(n int) {
	w.bytes += n
	buffered.Add(int64(n))
}

func (w *window) post() {
	if len(w.ready) > 0 {
		w.queue.Post(w.ready...)
		clear(w.ready)
		w.ready = w.ready[:0]
	}
}

func (w *window) end(c *fabric.Completion) {
	s := &w.slots[c.ID-w.first]
	s.done, s.err = true, c.Err
}

// discard ends the operations, and frees every piece.
func (w *window) discard() {
	_ = w.queue.Close() // what they come to no longer matters
	for len(w.slots) > 0 {
		w.pop()
	}
}
