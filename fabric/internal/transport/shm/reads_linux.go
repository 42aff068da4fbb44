package shm

import (
	"cmp"
	"context"
	"math"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// The first read of a neighbour's region from Alloc goes by frames, and asks for its
// file. Later ones are a copy, which needs nothing of the neighbour.

const (
	// maxMappings and maxMapped bound the regions of neighbours that an endpoint has mapped or asked for.
	maxMappings, maxMapped = 4096, 4 << 40
	// readTurn is the most that is copied at once.
	readTurn = 256 << 10
)

type reads struct {
	mappings map[region.Ref]*mapping
	// short holds the reads that end in one turn. The Scratch of one in long counts
	// those that were there before it, of which longEnded have left.
	short, long container.Queue[read]
	longEnded   uint64
}

func (s *reads) pending() bool { return s.short.Len()+s.long.Len() > 0 }

// read is under way, unless op is nil.
type read struct {
	op     *transport.RMA
	from   *mapping
	copied int
}

// mapping is a neighbour's region. file is nil until it has come, and after it was let go of.
type mapping struct {
	file   []byte
	length uint64
	// overdue is set once a tick has found it asked for and missing.
	overdue bool
}

func (m *mapping) open() bool { return m.file != nil && closedWord(m.file).Load() == 0 }

// Post implements transport.RMAConn. Whatever is wrong with a read, the owner says so.
func (c *conn) Post(op *transport.RMA) bool {
	if op.Verb != transport.Read || !op.Ref.Mappable() || c.ending || c.hungUp {
		return false
	}
	m := c.reads.mappings[op.Ref]
	if m == nil {
		c.ask(op.Ref)
		return false
	}
	if m.file == nil && op.Alone {
		c.readSocket() // The file was sent before the first read's answer.
	}
	if !m.open() || region.Check(m.length, region.Read, op.Offset, uint64(len(op.Buf)), region.Read) != region.OK {
		return false
	}
	op.Scratch, op.Err = c.reads.longEnded+uint64(c.reads.long.Len()), nil
	if len(op.Buf) > readTurn {
		c.reads.long.Push(read{op: op, from: m})
	} else {
		c.reads.short.Push(read{op: op, from: m})
	}
	c.activate()
	c.t.awake = true
	return true
}

func (c *conn) ask(ref region.Ref) {
	if c.t.mappings >= maxMappings || !c.reserve(headerSize+refSize) {
		return
	}
	c.publishOpen()
	appendRef(c.ours.at(c.head)[:headerSize], ref)
	c.publish(askRecord, headerSize+refSize)
	if c.reads.mappings == nil {
		c.reads.mappings = map[region.Ref]*mapping{}
	}
	c.reads.mappings[ref] = new(mapping)
	c.t.mappings++
}

// takeGrant maps a file that was asked for, and closes it.
func (c *conn) takeGrant(message []byte, fd int) {
	m, length := c.reads.mappings[parseRef(message)], le.Uint64(message[refSize:])
	if m == nil || m.file != nil || length > min(maxMapped, math.MaxInt/2) || c.t.mapped+length > maxMapped ||
		checkFile(fd, regionFileSize(int(length))) != nil {
		discard([]int{fd})
		return
	}
	defer closeFile(&fd)
	if file, err := unix.Mmap(fd, 0, regionFileSize(int(length)), unix.PROT_READ, unix.MAP_SHARED); err == nil {
		m.file, m.length = file, length
		c.t.mapped += length
	}
}

// Cancel implements transport.RMAConn. A long read need not wait for its turn to end.
func (c *conn) Cancel(op *transport.RMA) {
	if s := &c.reads; op.Err == nil && len(op.Buf) > readTurn {
		r := s.long.At(int(op.Scratch - s.longEnded))
		s.short.Push(*r)
		r.op = nil
	}
	op.Err = context.Canceled
}

// serveReads copies one turn's bytes for the short reads, and one for the oldest long one.
func (c *conn) serveReads() {
	s := &c.reads
	for left, turns := readTurn, s.short.Len(); left > 0 && turns > 0; turns-- {
		r := s.short.Pop()
		if left -= len(r.op.Buf) - r.copied; turns > 1 {
			s.short.At(0).prefetch()
		}
		c.advance(&r)
		c.complete(r)
	}
	if s.long.Len() == 0 {
		return
	}
	if r := s.long.At(0); r.op == nil || c.advance(r) {
		s.longEnded++
		c.complete(s.long.Pop())
	}
}

func (r *read) prefetch() {
	if r.from.file != nil {
		region.Prefetch(r.from.file[r.op.Offset:][:len(r.op.Buf)])
		region.Prefetch(r.op.Buf)
	}
}

// advance copies the next part of a read, and reports whether that has ended.
func (c *conn) advance(r *read) (ended bool) {
	switch op := r.op; {
	case op.Err != nil:
	case c.ending:
		op.Err = cmp.Or[error](c.why, errClosed)
	case !r.from.open():
		op.Err = transport.VerdictError(region.BadKey)
	default:
		part := op.Buf[r.copied:min(r.copied+readTurn, len(op.Buf))]
		if region.Copy(part, r.from.file[op.Offset+uint64(r.copied):]) != region.OK {
			op.Err = transport.ErrBuffer
		}
		r.copied += len(part)
	}
	return r.op.Err != nil || r.copied == len(r.op.Buf)
}

func (c *conn) complete(r read) {
	if r.op == nil {
		return
	}
	if r.op.InDoubt = r.op.Err != nil && r.copied > 0; r.op.Err == nil {
		c.traffic.Direct++
		c.t.traffic.Direct++
	}
	c.events.Completed(r.op)
}

// sweepMappings lets go of closed regions, and of questions that had no answer.
func (c *conn) sweepMappings() {
	for ref, m := range c.reads.mappings {
		if m.file == nil && !m.overdue {
			m.overdue = true
		} else if !m.open() {
			c.forget(ref)
		}
	}
	c.reads.short.Trim()
	c.reads.long.Trim()
}

func (c *conn) forget(ref region.Ref) {
	m := c.reads.mappings[ref]
	delete(c.reads.mappings, ref)
	c.t.mappings--
	if file := m.file; file != nil {
		c.t.mapped -= m.length
		m.file = nil
		// The last mapping of a large file takes long to go.
		go func() { _ = unix.Munmap(file) }()
	}
}
