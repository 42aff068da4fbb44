package udp

import (
	"sort"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// Copied frames share buffers, which are larger while much is waiting.
	minSendBuffer, maxSendBuffer = 2 << 10, 32 << 10
	// minSendLimit is how much a stream may hold beyond two congestion windows.
	minSendLimit = 256 << 10
	// maxUnsentData keeps two GSO batches ready. A small frame waits behind no more.
	maxUnsentData = 128 << 10
)

// segment is a part of the outgoing stream.
type segment struct {
	start, end uint64
	// data is in buffer, or is the memory of owner. It is nil if the segment is
	// skipped, for cause or else as the end of the stream.
	data   []byte
	buffer *container.Buffer
	owner  any
	cause  region.Verdict
}

// sendStream is the bytes for the peer, from the first that it has not acknowledged.
type sendStream struct {
	segments         container.Queue[segment]
	acked, sent, end uint64
	// dataEnd is the end of the latest data, and coming how much more the engine has been refused.
	dataEnd uint64
	coming  int
	// Writable is owed for a refused Send, or a refused SendData.
	refusedFrame, refusedData bool
}

func (o *sendStream) unsent() int { return int(o.end - o.sent) }

func (o *sendStream) last() *segment { return o.segments.At(o.segments.Len() - 1) }

// Send implements transport.Conn.
func (s *session) Send(head, body []byte) bool {
	if s.state > open {
		return true // Ended follows, and says why this was not delivered.
	}
	o, size := &s.out, len(head)+len(body)
	if o.segments.Len() == 0 || o.last().buffer == nil || cap(o.last().data)-len(o.last().data) < size {
		held := int(o.end - o.acked)
		// An empty stream takes one frame whatever the budget.
		if held > 0 && (held > s.sendLimit() || s.t.buffered+size > s.t.cfg.Budget) {
			o.refusedFrame = true
			return false
		}
		room := min(max(held, minSendBuffer), maxSendBuffer)
		if held > 0 && o.last().buffer == nil {
			room = 0 // More data is likely to follow, and would leave the rest unused.
		}
		s.addBuffer(max(size, room))
	}
	last := o.last()
	last.data = append(append(last.data, head...), body...)
	last.end += uint64(size)
	o.end = last.end
	s.schedule()
	return true
}

func (s *session) sendLimit() int { return minSendLimit + 2*s.window.size }

func (s *session) addBuffer(size int) {
	b := s.t.newBuffer(size)
	s.out.segments.Push(segment{start: s.out.end, end: s.out.end, data: b.Bytes, buffer: b})
}

// SendData implements transport.DataConn.
func (s *session) SendData(head, data []byte, owner any, coming int) bool {
	o := &s.out
	if s.state > open {
		return true
	}
	if !s.wantsData() {
		o.refusedData, o.coming = true, len(data)+coming
		return false
	}
	s.addBuffer(len(head))
	s.Send(head, nil)
	start := o.end
	o.end += uint64(len(data))
	o.dataEnd = o.end
	o.segments.Push(segment{start: start, end: o.end, data: data, owner: owner})
	return true
}

func (s *session) wantsData() bool {
	o := &s.out
	return o.dataEnd < o.sent+uint64(min(s.window.size, maxUnsentData)) && o.end-o.acked < maxStream/2
}

// Revoke implements transport.DataConn.
func (s *session) Revoke(owner any, cause region.Verdict) {
	o := &s.out
	for i := range o.segments.Len() {
		if g := o.segments.At(i); g.owner == owner {
			g.skip(cause)
		}
	}
}

func (g *segment) skip(cause region.Verdict) { g.data, g.owner, g.cause = nil, nil, cause }

// finish adds the end of the stream, which takes the place of one byte.
func (o *sendStream) finish() {
	o.segments.Push(segment{start: o.end, end: o.end + 1})
	o.end++
}

// find returns the index of the segment that holds the byte at offset.
func (o *sendStream) find(offset uint64) int {
	const nearEnd = 8 // where all but repairs are
	n := o.segments.Len()
	for i := n - 1; i >= max(n-nearEnd, 0); i-- {
		if o.segments.At(i).start <= offset {
			return i
		}
	}
	return sort.Search(n, func(i int) bool { return o.segments.At(i).end > offset })
}

// release frees the stream up to where the peer has it.
func (s *session) release(ack uint64) {
	o := &s.out
	for o.acked = ack; o.segments.Len() > 0 && o.segments.At(0).end <= ack; o.segments.Drop() {
		switch g := o.segments.At(0); {
		case g.buffer == nil:
		case o.segments.Len() == 1 && cap(g.data) == minSendBuffer && !s.life.idle:
			g.start, g.data = g.end, g.data[:0] // for the next frame of an exchange
			return
		default:
			s.t.freeBuffer(g.buffer)
		}
	}
}

// raiseWritable tells the engine if what was refused is worth trying again.
func (s *session) raiseWritable() (raised bool) {
	o := &s.out
	raised = s.state == open && (o.refusedData && s.wantsData() || o.refusedFrame && int(o.end-o.acked) <= s.sendLimit()*3/4)
	if raised {
		o.refusedFrame, o.refusedData, o.coming = false, false, 0
		s.events.Writable()
	}
	return raised
}

func (s *session) freeSendStream() {
	for o := &s.out; o.segments.Len() > 0; {
		if g := o.segments.Pop(); g.buffer != nil {
			s.t.freeBuffer(g.buffer)
		}
	}
	s.out.segments.Trim()
}
