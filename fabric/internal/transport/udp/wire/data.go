package wire

// DataSize is what precedes the options and the data of a Data packet.
const DataSize = HeaderSize + 12

// Fields follow the Header of every Data packet. Offsets are the low halves of
// places in a direction's byte stream.
type Fields struct {
	// Offset is the place of the packet's data, and Ack how much of the other
	// direction has arrived without a gap.
	Offset, Ack uint32
	// Grant is the low bits of the packet number from which on the other end must send no data.
	Grant uint16
	// Backlog is how many more packets of data the sender has ready.
	Backlog uint16
}

// PutData starts a Data packet.
func PutData(b *[DataSize]byte, flags Flags, to SessionID, number uint64, f Fields) {
	le.PutUint32(b[0:], Header{Type: Data, Flags: flags}.start())
	le.PutUint64(b[4:], uint64(to))
	le.PutUint32(b[12:], uint32(number))
	le.PutUint32(b[16:], f.Offset)
	le.PutUint32(b[20:], f.Ack)
	le.PutUint32(b[24:], uint32(f.Grant)|uint32(f.Backlog)<<16)
}

// FieldsSize is the length of Fields.
const FieldsSize = DataSize - HeaderSize

// ParseFields reads the start of a Data packet's body.
func ParseFields(b *[FieldsSize]byte) Fields {
	return Fields{le.Uint32(b[0:]), le.Uint32(b[4:]), le.Uint16(b[8:]), le.Uint16(b[10:])}
}

// PingKind says what a ping is for, and so what its value means.
type PingKind uint8

const (
	// Keepalive travels by the kernel's sockets. Its value is when it was sent.
	Keepalive PingKind = iota
	// TailProbe is a Keepalive that follows data which has had no acknowledgement.
	TailProbe
	// SocketProbe and BypassProbe are padded to their value, and test a link for that size.
	SocketProbe
	BypassProbe
	// PathChallenge asks a new address to echo a random value.
	PathChallenge
	// PingKinds counts them.
	PingKinds
)

// AbortReason says why a session was cut.
type AbortReason uint8

// The reasons. One that is unknown is read as AbortClosed.
const (
	AbortClosed AbortReason = iota + 1
	AbortSilence
	AbortViolation
	AbortNoXDP
)

// MaxRanges bounds the Ranges of a packet.
const MaxRanges = 32

// Range is some bytes that have arrived after a gap, counted from Fields.Ack.
type Range struct{ Start, End uint32 }

// Options are what few packets say. What a packet does not say is zero.
type Options struct {
	Ranges []Range
	// Duplicate is one more than the Offset of a packet whose data had arrived before.
	Duplicate uint64
	// Pings and Pongs hold values by kind. A pong echoes a ping.
	Pings, Pongs [PingKinds]uint64
	// KeepaliveMillis is how rarely the sender would like to be pinged.
	KeepaliveMillis uint64
	// Skip stands for so many bytes of data that will never be sent, because of
	// SkipCause. One byte without a cause is the end of the stream.
	Skip, SkipCause uint64
	Abort           uint64
}

// An option is a type and a value of 8 bytes. optionEnd has no value, and data
// follows it. optionPadding has none either, and what follows it is ignored.
const (
	optionEnd = iota
	optionPadding
	optionRange
	optionDuplicate
	optionKeepalive
	optionSkip
	optionSkipCause
	optionAbort
	optionPing = 16 // plus the kind
	optionPong = 32 // plus the kind

	optionSize = 1 + 8
)

// value returns where o keeps an option of that type, or nil.
func (o *Options) value(option byte) *uint64 {
	switch kind := PingKind(option % 16); {
	case option == optionDuplicate:
		return &o.Duplicate
	case option == optionKeepalive:
		return &o.KeepaliveMillis
	case option == optionSkip:
		return &o.Skip
	case option == optionSkipCause:
		return &o.SkipCause
	case option == optionAbort:
		return &o.Abort
	case option&^15 == optionPing && kind < PingKinds:
		return &o.Pings[kind]
	case option&^15 == optionPong && kind < PingKinds:
		return &o.Pongs[kind]
	}
	return nil
}

// Append adds the options to b. Data may follow.
func (o *Options) Append(b []byte) []byte {
	for _, r := range o.Ranges {
		b = le.AppendUint32(le.AppendUint32(append(b, optionRange), r.Start), r.End)
	}
	for option := range byte(optionPong + PingKinds) {
		if v := o.value(option); v != nil && *v != 0 {
			b = le.AppendUint64(append(b, option), *v)
		}
	}
	return append(b, optionEnd)
}

// Pad fills b, which ends with its options, up to size bytes.
func Pad(b []byte, size int) []byte {
	b[len(b)-1] = optionPadding
	return padTo(b, size)
}

func padTo(b []byte, size int) []byte { return append(b, make([]byte, max(size-len(b), 0))...) }

// Parse reads the options that start p, and returns the data that follows them.
// It skips those that it does not know, and reuses the memory of o.Ranges.
func (o *Options) Parse(p []byte) (data []byte, err error) {
	*o = Options{Ranges: o.Ranges[:0]}
	for ; len(p) > 0; p = p[optionSize:] {
		switch {
		case p[0] == optionEnd:
			return p[1:], nil
		case p[0] == optionPadding:
			return nil, nil
		case len(p) < optionSize, p[0] == optionRange && len(o.Ranges) == MaxRanges:
			return nil, ErrMalformed
		case p[0] == optionRange:
			o.Ranges = append(o.Ranges, Range{le.Uint32(p[1:]), le.Uint32(p[5:])})
		default:
			if v := o.value(p[0]); v != nil {
				*v = le.Uint64(p[1:])
			}
		}
	}
	return nil, ErrMalformed
}
