package wire

import "time"

// The body of a Data packet is the count of stream bytes received, then frames.
// A piece or padding runs to the end of the packet.
const (
	framePadding   = 0
	framePing      = 1
	frameAck       = 2 // plus the lane
	frameChallenge = 4
	frameResponse  = 5
	frameAbort     = 6
)

// PieceKind says what a piece of data is part of. It is also the frame's type.
type PieceKind uint8

const (
	// StreamPiece is part of the stream of records.
	StreamPiece PieceKind = 8 + iota
	// WritePiece is part of the sender's long write.
	WritePiece
	// ReadPiece is part of the answer to the receiver's long read.
	ReadPiece
)

// Piece places some bytes in the stream or in a transfer.
type Piece struct {
	// Op is the operation whose transfer it is; 0 in the stream.
	Op     uint64
	Offset uint64
	Kind   PieceKind
}

const (
	streamPieceHeader = 1 + 8
	bulkPieceHeader   = 1 + 8 + 4
)

// Append adds the frame's header to b. The data follows it.
func (p *Piece) Append(b []byte) []byte {
	b = append(b, byte(p.Kind))
	if p.Kind == StreamPiece {
		return le.AppendUint64(b, p.Offset)
	}
	return le.AppendUint32(le.AppendUint64(b, p.Op), uint32(p.Offset))
}

// AbortReason says why a session was cut.
type AbortReason uint8

// The reasons. One that is unknown is read as AbortClosed.
const (
	AbortClosed AbortReason = iota + 1
	AbortSilence
	AbortViolation
	AbortNoXDP
)

// AppendReceived starts a body.
func AppendReceived(b []byte, streamBytes uint64) []byte { return le.AppendUint64(b, streamBytes) }

// AppendPing adds a frame that asks for an acknowledgement at once.
func AppendPing(b []byte) []byte { return append(b, framePing) }

// AppendPadding fills b up to size bytes.
func AppendPadding(b []byte, size int) []byte {
	clear(b[len(b):size])
	return b[:size]
}

// AppendChallenge adds a frame that asks a new address to echo a nonzero token.
func AppendChallenge(b []byte, token uint64) []byte {
	return le.AppendUint64(append(b, frameChallenge), token)
}

// AppendResponse adds the echo of a challenge.
func AppendResponse(b []byte, token uint64) []byte {
	return le.AppendUint64(append(b, frameResponse), token)
}

// AppendAbort adds a frame that ends the session.
func AppendAbort(b []byte, why AbortReason) []byte { return append(b, frameAbort, byte(why)) }

// Ack is an acknowledgement frame: runs of packet numbers that have arrived,
// downwards from the largest.
type Ack []byte

const (
	ackHeader = 1 + 1 + 2 + 4
	ackRun    = 2 + 2
	// MaxRun is the longest run, and the longest gap between two.
	MaxRun = 1<<16 - 1
)

// AppendAck starts an Ack whose largest packet arrived delay ago. Exactly runs
// calls of AppendRun follow.
func AppendAck(b []byte, lane Lane, runs int, largest uint64, delay time.Duration) []byte {
	b = append(b, frameAck+byte(lane), byte(runs))
	b = le.AppendUint16(b, wireDelay(delay))
	return le.AppendUint32(b, uint32(largest))
}

func wireDelay(d time.Duration) uint16 { return uint16(min(d.Microseconds(), 1<<16-1)) }

// AppendRun adds a run of length numbers that lies gap numbers below the last one.
func AppendRun(b []byte, gap, length uint64) []byte {
	return le.AppendUint32(b, uint32(gap)|uint32(length)<<16)
}

// Largest is the low half of the largest number that has arrived.
func (a Ack) Largest() uint32 { return le.Uint32(a[4:]) }

// Delay is how long the receiver held the acknowledgement of Largest.
func (a Ack) Delay() time.Duration { return time.Duration(le.Uint16(a[2:])) * time.Microsecond }

// Runs counts the runs.
func (a Ack) Runs() int { return int(a[1]) }

// Run returns the i-th run.
func (a Ack) Run(i int) (gap, length uint64) {
	run := le.Uint32(a[ackHeader+i*ackRun:])
	return uint64(run & MaxRun), uint64(run >> 16)
}

// Body is all that a Data packet says. What it does not say is zero.
type Body struct {
	// Received is how much of the receiver's stream has arrived without a gap.
	Received            uint64
	Acks                [Lanes]Ack
	Challenge, Response uint64
	Ping                bool
	Abort               AbortReason
	Piece               Piece
	Data                []byte
}

// Parse reads the body p into b.
func (b *Body) Parse(p []byte) error {
	if len(p) < 8 {
		return ErrMalformed
	}
	*b = Body{Received: le.Uint64(p)}
	for p = p[8:]; len(p) > 0; {
		n := b.parseFrame(p)
		if n == 0 {
			return ErrMalformed
		}
		p = p[n:]
	}
	return nil
}

// parseFrame returns the length of the frame that starts p, or 0 if there is none.
func (b *Body) parseFrame(p []byte) int {
	switch kind := p[0]; {
	case kind == byte(StreamPiece) && len(p) > streamPieceHeader:
		b.Piece, b.Data = Piece{Kind: StreamPiece, Offset: le.Uint64(p[1:])}, p[streamPieceHeader:]
		return len(p)
	case (kind == byte(WritePiece) || kind == byte(ReadPiece)) && len(p) > bulkPieceHeader:
		b.Piece = Piece{Kind: PieceKind(kind), Op: le.Uint64(p[1:]), Offset: uint64(le.Uint32(p[9:]))}
		b.Data = p[bulkPieceHeader:]
		return len(p)
	case kind&^1 == frameAck && len(p) >= ackHeader && len(p) >= ackHeader+int(p[1])*ackRun:
		n := ackHeader + int(p[1])*ackRun
		b.Acks[kind-frameAck] = Ack(p[:n])
		return n
	case kind == framePadding:
		return len(p)
	case kind == framePing:
		b.Ping = true
		return 1
	case kind == frameChallenge && len(p) >= 9:
		b.Challenge = le.Uint64(p[1:])
		return 9
	case kind == frameResponse && len(p) >= 9:
		b.Response = le.Uint64(p[1:])
		return 9
	case kind == frameAbort && len(p) >= 2:
		b.Abort = max(AbortReason(p[1]), AbortClosed)
		return 2
	}
	return 0
}
