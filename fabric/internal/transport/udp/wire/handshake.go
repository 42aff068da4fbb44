package wire

import (
	"net/netip"
	"time"
)

// The bodies of the handshake's packets, each followed by a checksum:
//
//	Hello    HasSecret or 0, padded so that no answer is longer
//	Cookie   the cookie
//	Connect  the cookie, then Params, under a Secret inside the first Noise message
//	Accept   Params, under a Secret inside the second Noise message
//	Refuse   a Refusal
const (
	CookieSize = 16
	HelloSize  = 64
	HasSecret  = 1
)

// AppendHello makes a Hello of the header in b.
func AppendHello(b []byte, hasSecret bool) []byte {
	if hasSecret {
		b = append(b, HasSecret)
	}
	return padTo(b, HelloSize-ChecksumSize)
}

// Refusal says why a dialer was turned away.
type Refusal uint8

// The refusals. Every version keeps the number of RefuseVersion.
const (
	RefuseNotListening Refusal = iota + 1
	RefuseFull
	RefuseVersion
	RefuseSecretNeeded
	RefuseSecretUnwanted
	RefuseSecretWrong
	RefuseNoXDP
	RefuseNoRoute
)

// VersionOf returns the version that a packet's header names.
func VersionOf(packet []byte) byte { return packet[1] }

// RefuseVersionOf returns the answer to a Hello of another version. It bears the
// older of the two versions, which both sides can read.
func RefuseVersionOf(hello []byte) []byte {
	h, _ := ParseHeader(hello)
	b := Header{Type: Refuse, Flags: ToSocket, Session: h.Session.Other()}.Append(nil)
	b[1] = min(VersionOf(hello), Version)
	return AppendChecksum(append(b, byte(RefuseVersion), Version))
}

// Features are what an end asks for. Unknown ones are ignored.
type Features uint32

// NoGSO asks the peer to send long transfers as it does small operations.
const NoGSO Features = 1

// Params is what each end says of itself.
type Params struct {
	Features    Features
	PeerTimeout time.Duration
	// Port is the end's own UDP port, before any translation, and Addr the
	// address at which it got the other end's last packet.
	Addr netip.Addr
	Port uint16
	// Serial counts the end's sessions, this one included, from a random start.
	// A Reset bears the count at its making.
	Serial uint32
	// Locality tells a peer on the same host that it is one.
	Locality [17]byte
}

const paramsSize = 4 + 4 + 16 + 2 + 4 + 17

// Append adds p to b.
func (p Params) Append(b []byte) []byte {
	addr := p.Addr.As16()
	b = le.AppendUint32(b, uint32(p.Features))
	b = le.AppendUint32(b, uint32(min(p.PeerTimeout.Milliseconds(), 1<<31-1)))
	b = le.AppendUint32(le.AppendUint16(append(b, addr[:]...), p.Port), p.Serial)
	return append(b, p.Locality[:]...)
}

// ParseParams reads Params, and ignores what later versions add to them.
func ParseParams(b []byte) (Params, error) {
	if len(b) < paramsSize {
		return Params{}, ErrMalformed
	}
	return Params{
		Features: Features(le.Uint32(b)), PeerTimeout: time.Duration(le.Uint32(b[4:])) * time.Millisecond,
		Addr: netip.AddrFrom16([16]byte(b[8:])).Unmap(), Port: le.Uint16(b[24:]), Serial: le.Uint32(b[26:]), Locality: [17]byte(b[30:]),
	}, nil
}
