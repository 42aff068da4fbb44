package wire

import "time"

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

// Refusal says why a dialer was turned away.
type Refusal uint8

// The refusals.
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

// Features are what an end can do or asks for. Unknown ones are ignored, and
// nothing new is sent to an end that has not named it here.
type Features uint32

const (
	// FastOnly asks the peer to keep long transfers on the fast lane.
	FastOnly Features = 1 << iota
	// Direct says that this end knows direct packets and the record Repeat.
	Direct
)

// Params is what each end says of itself.
type Params struct {
	Features    Features
	PeerTimeout time.Duration
	// Capacity is how many bytes can wait for it, unread, before some are dropped.
	Capacity int
}

const paramsSize = 4 + 4 + 4

// Append adds p to b.
func (p Params) Append(b []byte) []byte {
	const most = 1<<31 - 1
	b = le.AppendUint32(b, uint32(p.Features))
	b = le.AppendUint32(b, uint32(min(p.PeerTimeout.Milliseconds(), most)))
	return le.AppendUint32(b, uint32(min(p.Capacity, most)))
}

// ParseParams reads Params, and ignores what later versions add to them.
func ParseParams(b []byte) (Params, error) {
	if len(b) < paramsSize {
		return Params{}, ErrMalformed
	}
	return Params{Features(le.Uint32(b)), time.Duration(le.Uint32(b[4:])) * time.Millisecond, int(le.Uint32(b[8:]))}, nil
}
