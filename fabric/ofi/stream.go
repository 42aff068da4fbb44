//go:build ofi && linux && cgo

package ofi

import (
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

// A link's frames, each after its length in 2 bytes, form a stream that is cut
// into packets. A packet is one libfabric message, which begins:
//
//	0  the receiver's link id, 8 bytes: a provider may not know the sender
//	8  kind
//	9  number, 2 bytes, of a data packet: they complete in any order
//	11 the number, 2 bytes, of the next packet that the sender awaits
//
// Numbers are little-endian. At most window data packets are unacknowledged,
// which bounds what a provider or this package has to hold for a receiver.
const (
	headerSize = 13
	// maxPacket stays below the 16 KiB from which gni and rxm need the sender's
	// help to deliver. A sender that died then would keep a receive buffer.
	maxPacket  = 16<<10 - 256
	maxPayload = maxPacket - headerSize
	// efaPayload fits one packet of that device. A longer message takes its receive
	// with the first packet, and if the sender is then lost, so is the receive.
	efaPayload = 8<<10 - headerSize
	window     = 32

	// streamBuffer holds what is left of a packet and two of the longest frames.
	streamBuffer = 3 * (rdma.MaxFrame + 2)
)

type packetKind uint8

const (
	packetData  packetKind = 1
	packetAck   packetKind = 2
	packetProbe packetKind = 3
	packetEcho  packetKind = 4 // answers a probe
)

type header struct {
	link           uint64
	kind           packetKind
	number, awaits uint16
}

func (h header) put(b []byte) {
	le.PutUint64(b, h.link)
	b[8] = byte(h.kind)
	le.PutUint16(b[9:], h.number)
	le.PutUint16(b[11:], h.awaits)
}

func parseHeader(b []byte) header {
	return header{le.Uint64(b), packetKind(b[8]), le.Uint16(b[9:]), le.Uint16(b[11:])}
}

// stream is the state of a link's frames.
type stream struct {
	out         []byte            // not yet in a packet; nil while there is nothing
	buffer      *container.Buffer // holds out
	next, acked uint16

	awaits, told uint16
	early        map[uint16][]byte // payloads that came before their turn
	partial      []byte            // the start of a frame
	owesEcho     bool
}

func (l *link) Send(head, body []byte) bool {
	size := len(head) + len(body)
	if len(l.out)+2+size > streamBuffer {
		if l.flush(); len(l.out)+2+size > streamBuffer {
			l.wantsRoom = true
			return false
		}
	}
	if l.out == nil {
		l.buffer = container.NewBuffer(streamBuffer)
		l.out, l.d.buffered = l.buffer.Bytes, l.d.buffered+streamBuffer
	}
	l.out = append(append(le.AppendUint16(l.out, uint16(size)), head...), body...)
	l.touch()
	return true
}

// touch has the next Flush flush the link.
func (l *link) touch() {
	if !l.dirty {
		l.dirty = true
		l.d.dirty = append(l.d.dirty, l)
	}
}

// flush sends what it can. For the rest an acknowledgement or a retry comes.
func (l *link) flush() {
	if l.owesEcho && l.sendPacket(packetEcho, nil) {
		l.owesEcho = false
	}
	rest := l.out
	for len(rest) > 0 && l.next-l.acked < window {
		n := min(len(rest), l.d.profile.maxPayload)
		if !l.sendPacket(packetData, rest[:n]) {
			break
		}
		l.next++
		rest = rest[n:]
	}
	if len(rest) < len(l.out) && l.wantsRoom {
		l.wait()
	}
	if len(rest) == 0 {
		l.releaseBuffer()
	} else if len(rest) < len(l.out) {
		l.out = l.out[:copy(l.out, rest)]
	}
	if l.awaits-l.told >= window/2 {
		l.sendPacket(packetAck, nil)
	}
}

func (l *link) releaseBuffer() {
	if l.out != nil {
		l.buffer.Free()
		l.out, l.buffer, l.d.buffered = nil, nil, l.d.buffered-streamBuffer
	}
}

func (l *link) sendPacket(kind packetKind, payload []byte) bool {
	s, err := l.slot(l.packets, headerSize+len(payload))
	if err != nil {
		l.failure = transport.Faultf(transport.ErrPeerLost, "no memory to send to %v from: %v", l.remote, err)
	}
	if s == nil {
		return false
	}
	header{l.peerID, kind, l.next, l.awaits}.put(s.data)
	s.probe = kind == packetProbe || kind == packetEcho
	if !l.start(&l.packets, verbSend, s, headerSize+copy(s.data[headerSize:], payload), 0, 0) {
		return false
	}
	l.told = l.awaits
	return true
}

// receive takes a packet. Its payload is valid until it returns.
func (l *link) receive(h header, payload []byte) {
	if ahead := h.awaits - l.acked; ahead != 0 && ahead <= l.next-l.acked {
		l.acked = h.awaits
		if l.out != nil {
			l.touch()
		}
	}
	switch ahead := h.number - l.awaits; {
	case h.kind == packetProbe:
		l.owesEcho, l.expecting = true, false
		l.touch()
	case h.kind == packetEcho:
		if l.probing {
			l.probing = false
			l.ev.Connected()
		}
	case h.kind == packetAck:
	case h.kind != packetData || ahead >= window || l.probing:
		l.d.drop("bad_packet")
	case ahead > 0:
		if l.early == nil {
			l.early = map[uint16][]byte{}
		}
		l.early[h.number] = slices.Clone(payload)
	default:
		for more := true; more && !l.closed; {
			l.awaits++
			l.deliver(payload)
			if payload, more = l.early[l.awaits]; more {
				delete(l.early, l.awaits)
			}
		}
		if l.awaits-l.told >= window/2 {
			l.touch()
		}
	}
}

// deliver raises the frames that the next bytes of the stream complete.
func (l *link) deliver(b []byte) {
	for len(b) > 0 && !l.closed {
		var frame []byte
		if n := frameEnd(b); len(l.partial) == 0 && n <= len(b) {
			frame, b = b[2:n], b[n:]
		} else {
			n = min(frameEnd(l.partial)-len(l.partial), len(b))
			l.partial, b = append(l.partial, b[:n]...), b[n:]
			if frameEnd(l.partial) > len(l.partial) {
				continue
			}
			frame, l.partial = l.partial[2:], l.partial[:0]
		}
		if len(frame) == 0 || len(frame) > rdma.MaxFrame {
			l.fail(transport.Faultf(transport.LostProtocol, "%v sent a frame of %d bytes", l.remote, len(frame)))
			return
		}
		l.ev.Frame(frame)
	}
}

// frameEnd returns how many bytes the frame that b begins is known to take.
func frameEnd(b []byte) int {
	if len(b) < 2 {
		return 2
	}
	return 2 + int(le.Uint16(b))
}
