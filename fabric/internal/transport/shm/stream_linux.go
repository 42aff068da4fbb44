package shm

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// fullRecord is the size at which frames are published before Flush, so that the reader can start.
	fullRecord = 2 << 10
	// dataRoom is the room that SendData needs. It leaves some for the frames that pass it.
	dataRoom = transport.MaxData + 2*transport.MaxFrame
	// tailStep is how far the reader goes before it tells the writer.
	tailStep = 16 << 10
	// maxFrames and maxBytes end a neighbour's turn, so that the program can post its next receives in time.
	maxFrames, maxBytes = 100, 64 << 10
)

// writer is our end of our ring.
type writer struct {
	// head is the position of the next record, and open its size so far, or zero.
	head uint64
	open int
	// limit is where the room ended when last looked at.
	limit uint64
	// unflushed is set while the neighbour is in line for Flush, and refused while Writable is owed.
	unflushed, refused bool
}

// reader is our end of the neighbour's ring.
type reader struct {
	// tail is the position of the next record, and told the last one that the neighbour was told.
	tail, told uint64
}

// hasRoom tells whether n more bytes fit, with the headers around them.
func (c *conn) hasRoom(n int) bool {
	end := c.head + uint64(c.open+n+3*lineSize)
	if end > c.limit {
		// A false tail harms only the neighbour's own reading.
		c.limit = min(c.theirs.tail.Load(), c.head) + ringSize
	}
	return end <= c.limit
}

func (c *conn) writable() bool { return c.refused && c.hasRoom(dataRoom) }

// reserve reports whether n more bytes may be written, and otherwise sees to Writable.
func (c *conn) reserve(n int) bool {
	if c.ending {
		return false
	}
	if !c.unflushed {
		c.unflushed, c.t.unflushed = true, append(c.t.unflushed, c)
		c.activate()
	}
	if c.hasRoom(n) {
		return true
	}
	if c.refused = true; c.asleep { // without having asked to be woken for room
		c.t.cfg.Poller.Wake()
	}
	return false
}

// Send implements transport.Conn. A fault in body leaves the stream as it was.
func (c *conn) Send(head, body []byte) bool {
	if !c.reserve(len(head) + len(body)) {
		return false
	}
	record, size := c.ours.at(c.head), max(c.open, headerSize)
	size += copy(record[size:], head)
	size += copyIn(record[size:], body)
	if c.open = size; size >= fullRecord {
		c.publishOpen()
	}
	return true
}

// SendData implements transport.DataConn.
func (c *conn) SendData(head, data []byte, _ any, _ int) bool {
	if !c.reserve(dataRoom-transport.MaxData+len(data)) || !c.Send(head, nil) {
		return false
	}
	c.publishOpen()
	kind := dataRecord
	if region.Guard(func() { copyIn(c.ours.at(c.head)[lineSize:], data) }) != region.OK {
		kind = skipRecord
	}
	c.publish(kind, lineSize+len(data))
	c.wake(wakeForRecords)
	return true
}

func (c *conn) publish(kind recordKind, size int) {
	c.head, c.open = c.ours.publish(c.head, kind, size), 0
	c.traffic.SentSHM++
	c.t.traffic.SentSHM++
}

func (c *conn) publishOpen() {
	if c.open > 0 {
		c.publish(bytesRecord, c.open)
	}
}

func (c *conn) flush() {
	if c.unflushed = false; !c.ending {
		c.publishOpen()
		c.wake(wakeForRecords)
	}
}

// receive takes one turn's records.
func (c *conn) receive() {
	for frames, end := 0, c.tail+maxBytes; frames < maxFrames && c.tail < end && !c.ending; {
		kind, size, found := c.theirs.peek(c.tail)
		switch {
		case !found:
			return
		case size < headerSize || size > maxRecord:
			c.violate("a record in its ring has an impossible length")
			return
		case c.theirs.state.Load() == stateAborted:
			// It has told its program that these operations failed.
			c.end(c.whyGone())
			return
		}
		switch record := c.theirs.at(c.tail)[:size:size]; {
		case kind == bytesRecord:
			frames += c.events.Received(record[headerSize:])
		case kind == dataRecord && size > lineSize:
			frames += c.events.Received(record[lineSize:])
		case kind == skipRecord && size > lineSize:
			c.events.Skipped(size-lineSize, region.Faulted)
		case kind == askRecord && size == headerSize+refSize:
			c.grant(parseRef(record[headerSize:]))
			frames += maxFrames / 8 // It costs a system call.
		default:
			c.violate("a record in its ring is of no known kind")
		}
		c.traffic.ReceivedSHM++
		c.t.traffic.ReceivedSHM++
		if c.tail += span(size); c.tail-c.told >= tailStep {
			c.told = c.tail
			c.ours.tail.Store(c.tail)
			c.wake(wakeForRoom)
		}
	}
}
