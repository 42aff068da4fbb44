// Package wire holds the formats of the UDP transport, as doc.go
// describes them. Integers are little-endian. Parsers lend slices of their
// input, and Append functions add to the slice that they are given.
package wire

import (
	"encoding/binary"
	"errors"
)

var le = binary.LittleEndian

// The header is in the clear and at fixed offsets, for the XDP program to read.
const (
	Magic      = 0xFA
	Version    = 2
	HeaderSize = 16
)

// The reasons for which a packet cannot be read.
var (
	ErrForeign   = errors.New("not an xfab packet")
	ErrVersion   = errors.New("unknown protocol version")
	ErrChecksum  = errors.New("wrong checksum")
	ErrMalformed = errors.New("malformed packet")
)

// Type says what follows the header.
type Type uint8

// The packet types.
const (
	Data          Type = 1
	DirectRequest Type = 2
	DirectReply   Type = 3

	Hello   Type = 16
	Cookie  Type = 17
	Connect Type = 18
	Accept  Type = 19
	Refuse  Type = 20
	Reset   Type = 21
)

// Flags are the header's single bits. Unknown ones are ignored.
type Flags uint8

const (
	// ToSocket tells the XDP program to leave the packet to the kernel's socket.
	ToSocket Flags = 1 << iota
	// AckNow asks the receiver not to delay its acknowledgement.
	AckNow
	// HasOptions says that Options precede the data.
	HasOptions
	// BypassFails says that the sender marks all its packets ToSocket, since others were lost.
	BypassFails
)

// SessionID names one end of a session. The dialer draws it at random. The
// ends differ in the lowest bit, so that an endpoint can dial itself.
type SessionID uint64

// Other returns the name of the other end.
func (id SessionID) Other() SessionID { return id ^ 1 }

// Listener tells whether id names the end that was dialed.
func (id SessionID) Listener() bool { return id&1 == 1 }

// Header starts every packet.
type Header struct {
	Type  Type
	Flags Flags
	// Session is the receiving end.
	Session SessionID
	// Number is the low half of the packet number.
	Number uint32
}

// Append adds the header to b.
func (h Header) Append(b []byte) []byte {
	b = le.AppendUint32(b, h.start())
	b = le.AppendUint64(b, uint64(h.Session))
	return le.AppendUint32(b, h.Number)
}

func (h Header) start() uint32 { return Magic | Version<<8 | uint32(h.Type)<<16 | uint32(h.Flags)<<24 }

// ParseHeader reads a packet's header. Every version keeps its layout, so it
// is also returned with ErrVersion.
func ParseHeader(packet []byte) (Header, error) {
	if len(packet) < HeaderSize || packet[0] != Magic {
		return Header{}, ErrForeign
	}
	h := Header{Type(packet[2]), Flags(packet[3]), SessionID(le.Uint64(packet[4:])), le.Uint32(packet[12:])}
	if packet[1] != Version {
		return h, ErrVersion
	}
	return h, nil
}

// Expand returns the number nearest to near whose low half is low.
func Expand(low uint32, near uint64) uint64 {
	distance := int64(int32(low - uint32(near)))
	if int64(near)+distance < 0 {
		return uint64(low)
	}
	return near + uint64(distance)
}
