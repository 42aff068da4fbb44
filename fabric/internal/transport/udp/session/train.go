package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// followTrain takes the packets at the start of a.Data that differ from the last
// one taken, h and last, only in carrying the next part of the same transfer.
// Nearly all of a train does, and needs none of what else receiveData looks at.
// It leaves the transfer's end, and the train's, to that.
func (s *Session) followTrain(l *lane, h wire.Header, last *wire.Body, a *netio.Arrival) {
	memory, got := s.destination(&last.Piece)
	next := last.Piece
	if next.Offset += uint64(len(last.Data)); got == nil || got.whole != next.Offset || len(got.beyond) > 0 {
		return
	}
	h.Flags &^= wire.AckNow
	var room [64]byte
	packets := uint64(0)
	for ; len(a.Data) > a.Segment; packets++ {
		h.Number++
		start, packet := next.Append(wire.AppendReceived(h.Append(room[:0]), last.Received)), a.Data[:a.Segment]
		size := len(packet) - len(start) - wire.ChecksumSize
		if size <= 0 || next.Offset+uint64(size) >= uint64(len(memory)) || string(packet[:len(start)]) != string(start) {
			break
		}
		if _, ok := wire.Checked(packet); !ok || region.Copy(memory[next.Offset:], packet[len(start):][:size]) != region.OK {
			break
		}
		next.Offset += uint64(size)
		a.Data = a.Data[a.Segment:]
	}
	got.whole = next.Offset
	l.seen.extend(packets)
	s.traffic.ReceivedKernel += packets
	s.host.Traffic.ReceivedKernel += packets
}

// destination returns the memory and the progress of p's transfer, if that is under way.
func (s *Session) destination(p *wire.Piece) ([]byte, *progress) {
	switch p.Kind {
	case wire.WritePiece:
		if v, memory := s.resume(p.Op, p.Kind, region.Write); v != nil {
			return memory, &v.got
		}
	case wire.ReadPiece:
		if slot := s.ops.reading(p.Op); slot != nil {
			return slot.op.Buf, &slot.got
		}
	}
	return nil, nil
}
