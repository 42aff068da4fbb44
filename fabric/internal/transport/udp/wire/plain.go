package wire

import "time"

// Nearly every packet of an exchange is plain: it acknowledges one run of its own
// lane, and then carries a piece of the stream. This is no format of its own, but
// one case of Body whose fields are at fixed offsets, and so quick to handle.
const (
	// PlainAckSize is the length of an Ack with one run.
	PlainAckSize = ackHeader + ackRun
	// PlainSize is what precedes the data of a plain packet.
	PlainSize = HeaderSize + plainBody

	plainBody = 8 + PlainAckSize + streamPieceHeader
)

// PutPlain starts a plain packet, whose Ack is of the run that ends with largest.
func PutPlain(b *[PlainSize]byte, h Header, received, largest, run uint64, delay time.Duration, offset uint64) {
	le.PutUint32(b[0:], h.start())
	le.PutUint64(b[4:], uint64(h.Session))
	le.PutUint32(b[12:], h.Number)
	le.PutUint64(b[16:], received)
	le.PutUint64(b[24:], uint64(frameAck+h.Lane())|1<<8|uint64(wireDelay(delay))<<16|largest<<32)
	le.PutUint32(b[32:], uint32(run)<<16)
	b[36] = byte(StreamPiece)
	le.PutUint64(b[37:], offset)
}

// Plain is the body of a plain packet.
type Plain []byte

// IsPlain tells whether the body of a packet on lane is plain.
func IsPlain(body []byte, lane Lane) bool {
	return len(body) > plainBody && le.Uint16(body[8:]) == uint16(frameAck+lane)|1<<8 && body[20] == byte(StreamPiece)
}

// Received is as in Body.
func (p Plain) Received() uint64 { return le.Uint64(p) }

// Ack is the acknowledgement frame.
func (p Plain) Ack() [PlainAckSize]byte { return [PlainAckSize]byte(p[8:]) }

// Largest is that of the Ack.
func (p Plain) Largest() uint32 { return Ack(p[8:]).Largest() }

// Offset is the place of Data in the stream.
func (p Plain) Offset() uint64 { return le.Uint64(p[21:]) }

// Data is the piece of the stream.
func (p Plain) Data() []byte { return p[plainBody:] }
