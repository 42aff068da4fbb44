package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
)

const (
	// streamLimit bounds the unacknowledged stream that Send adds to.
	streamLimit = 512 << 10
	// streamCeiling adds the requests and answers of MaxOps operations each way,
	// which never wait for room. No stream reaches further ahead.
	streamCeiling = streamLimit + 128<<10
)

// outbound is the stream to the peer: its buffer holds all from acked on.
type outbound struct {
	buffer
	acked, sent uint64
	// refused is set while Writable is owed.
	refused bool
}

func (o *outbound) from(offset uint64) []byte { return o.bytes[o.head+int(offset-o.acked):] }

func (o *outbound) unsent() int { return o.len() - int(o.sent-o.acked) }

// inbound is the stream from the peer. Records are read in place from packets.
// The buffer holds, from consumed on, only what is split or ahead of a gap.
type inbound struct {
	buffer
	consumed uint64
	got      progress
}

// keepRest keeps the start of a record that follows the n bytes of data that were read.
func (in *inbound) keepRest(h *Host, data []byte, n int) {
	if in.consumed += uint64(n); n < len(data) {
		in.append(h, data[n:])
	}
}

// Send implements backend.Conn.
func (s *Session) Send(head, body []byte) bool {
	if s.state > open {
		return true // Ended follows, and says why this was not delivered.
	}
	o, size := &s.out, len(head)+len(body)
	// An empty stream takes one message whatever the budget: that is a session's floor.
	if o.len()+size > streamLimit || !o.reserve(s.host, wire.RecordHeader+size, o.len() == 0) {
		o.refused = true
		return false
	}
	o.bytes = append(append(wire.AppendRecord(o.bytes, wire.Message, size), head...), body...)
	s.Stir()
	return true
}

// roomInline makes room for an operation's data in the stream, if that leaves
// room for messages. Otherwise the data goes as a transfer, which needs none.
func (s *Session) roomInline(size int) bool {
	const always, most, header = 64, 16 << 10, 64
	return size <= always || size <= most && s.out.len()+size <= streamLimit/2 && s.out.reserve(s.host, header+size, false)
}

// reply adds a record about an operation to the stream.
func (s *Session) reply(kind wire.RecordKind, r wire.Reply) {
	s.out.reserve(s.host, r.Size(), true)
	s.out.bytes = r.Append(s.out.bytes, kind)
}

// delivered frees the stream up to where the peer has it.
func (s *Session) delivered(received uint64) {
	o := &s.out
	if received > o.sent {
		s.violate("it acknowledged data that was never sent")
		return
	}
	o.discard(int(received - o.acked))
	o.acked = received
	if s.host.Buffered > s.host.Budget/2 {
		o.trim(s.host)
	}
	switch {
	case s.state == closing && o.len() == 0:
		s.end(nil, 0)
	case s.state == open && o.refused && o.len() <= streamLimit*3/4:
		o.refused = false
		s.Events.Writable()
	}
}

// takeStream joins data to the stream and acts on the records that it completes.
func (s *Session) takeStream(offset uint64, data []byte) bool {
	in := &s.in
	if offset > in.got.whole+streamCeiling {
		return false
	}
	end := offset + uint64(len(data))
	if end <= in.got.whole {
		return true
	}
	if offset < in.got.whole {
		offset, data = in.got.whole, data[in.got.whole-offset:]
	}
	if offset == in.consumed && in.len() == 0 {
		in.got.whole = end
		in.keepRest(s.host, data, s.readRecords(data))
		return true
	}

	// What comes in order is within the floor: it is at most a record and a packet.
	growth := max(int(end-in.consumed)-in.len(), 0)
	if !in.reserve(s.host, growth, offset == in.got.whole) || !in.got.add(span{offset, end}) {
		return false
	}
	in.bytes = in.bytes[:len(in.bytes)+growth]
	copy(in.live()[offset-in.consumed:], data)
	n := s.readRecords(in.live()[:in.got.whole-in.consumed])
	in.consumed += uint64(n)
	if in.discard(n); s.host.Buffered > s.host.Budget/2 {
		in.trim(s.host)
	}
	return true
}

// readRecords acts on the whole records that start p, and returns their length.
func (s *Session) readRecords(p []byte) (n int) {
	for s.state < ending {
		size := wire.RecordSize(p[n:])
		switch {
		case size > wire.MaxRecord:
			s.violate("it sent an overlong record")
		case size > len(p)-n:
			return n
		case wire.RecordKind(p[n]) == wire.Message && size > wire.RecordHeader && s.state == open:
			s.Events.Message(p[n+wire.RecordHeader : n+size])
		case s.readRecord(wire.RecordKind(p[n]), p[n+wire.RecordHeader:n+size]) != nil:
			s.violate("it sent a malformed record")
		}
		n += size
		s.host.Records++
	}
	return len(p)
}

// readRecord takes any record but a message.
func (s *Session) readRecord(kind wire.RecordKind, body []byte) error {
	switch {
	case kind == wire.Finish:
		s.finished()
	case s.state != open:
		// After Close, the stream is only acknowledged.
	case kind >= wire.Write && kind <= wire.CompareSwap:
		var r wire.Request
		if err := r.Parse(kind, body); err != nil {
			return err
		}
		s.serve(&r)
	case kind == wire.Repeat:
		return s.serveRepeat(body)
	case kind >= wire.Proceed && kind <= wire.Cancel:
		var r wire.Reply
		if err := r.Parse(body); err != nil {
			return err
		}
		return s.readReply(kind, &r)
	default:
		return wire.ErrMalformed
	}
	return nil
}

func (s *Session) readReply(kind wire.RecordKind, r *wire.Reply) error {
	switch kind {
	case wire.Proceed:
		s.proceed(r.Op)
	case wire.Cancel:
		s.serveCancel(r.Op)
	default:
		return s.done(r)
	}
	return nil
}
