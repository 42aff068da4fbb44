package rdma

import (
	"encoding/binary"
	"errors"

	"github.com/xfab-io/xfab/internal/region"
)

// Version is that of the frames and of the devices' own formats. A device refuses
// a link of another.
const Version = 2

// kind is a frame's first byte.
type kind uint8

// The frames, each with what follows its kind. Numbers are little-endian, and a
// ref is a 4-byte id and a 16-byte token. A later version may append fields to
// a frame that does not end in a body, so bytes past the last field are ignored.
const (
	kindMessage      kind = 1  // body
	kindHello        kind = 2  // flags 1, timeout in ms 4, nonce 32, offloaded rights 1
	kindChallenge    kind = 3  // as Hello
	kindProof        kind = 4  // MAC 32
	kindWelcome      kind = 5  // MAC 32
	kindRefuse       kind = 6  // reason 1
	kindKeepalive    kind = 7  //
	kindAsk          kind = 8  // ref
	kindGrant        kind = 9  // ref, length 8, base 8, key 8, rights 1
	kindDeny         kind = 10 // ref, body: why the device failed, or none for a bad key
	kindRecall       kind = 11 // ref
	kindReturn       kind = 12 // ref
	kindClose        kind = 13 //
	kindCloseAck     kind = 14 //
	kindKeepaliveAck kind = 15 //
)

// flagSecret, in Hello and Challenge, says that the sender has a Secret.
const flagSecret = 1

const refSize = 4 + 16

// fixedSize is the length of each kind's fields.
var fixedSize = [...]int{
	kindHello: 38, kindChallenge: 38, kindProof: 32, kindWelcome: 32, kindRefuse: 1,
	kindAsk: refSize, kindGrant: refSize + 25, kindDeny: refSize, kindRecall: refSize, kindReturn: refSize,
	kindKeepaliveAck: 0,
}

// frame is any frame, decoded. Its kind says which fields count.
type frame struct {
	kind kind

	flags         uint8
	timeoutMillis uint32
	random        [32]byte // a nonce or a MAC
	reason        refusal

	ref    region.Ref
	length uint64
	key    Key
	rights region.Access // a region's, or those that are offloaded

	body []byte
}

var (
	errFrameKind  = errors.New("a frame of an unknown kind")
	errFrameShort = errors.New("a frame that is too short")
)

var le = binary.LittleEndian

func (f *frame) append(b []byte) []byte {
	b = append(b, byte(f.kind))
	switch f.kind {
	case kindHello, kindChallenge:
		b = le.AppendUint32(append(b, f.flags), f.timeoutMillis)
		b = append(append(b, f.random[:]...), byte(f.rights))
	case kindProof, kindWelcome:
		b = append(b, f.random[:]...)
	case kindRefuse:
		b = append(b, byte(f.reason))
	case kindAsk, kindGrant, kindDeny, kindRecall, kindReturn:
		b = append(le.AppendUint32(b, f.ref.ID), f.ref.Token[:]...)
	}
	if f.kind == kindGrant {
		b = le.AppendUint64(le.AppendUint64(b, f.length), f.key.Base)
		b = append(le.AppendUint64(b, f.key.Value), byte(f.rights))
	}
	return append(b, f.body...)
}

// parseFrame decodes b. The body is part of b.
func parseFrame(b []byte) (frame, error) {
	if len(b) == 0 {
		return frame{}, errFrameShort
	}
	f := frame{kind: kind(b[0])}
	if f.kind == 0 || int(f.kind) >= len(fixedSize) {
		return frame{}, errFrameKind
	}
	b = b[1:]
	if len(b) < fixedSize[f.kind] || f.kind == kindMessage && len(b) == 0 {
		return frame{}, errFrameShort
	}
	switch f.kind {
	case kindHello, kindChallenge:
		f.flags, f.timeoutMillis, f.random, f.rights = b[0], le.Uint32(b[1:]), [32]byte(b[5:]), region.Access(b[37])
	case kindProof, kindWelcome:
		f.random = [32]byte(b)
	case kindRefuse:
		f.reason = refusal(b[0])
	case kindAsk, kindGrant, kindDeny, kindRecall, kindReturn:
		f.ref, b = region.Ref{ID: le.Uint32(b), Token: [16]byte(b[4:])}, b[refSize:]
	}
	switch f.kind {
	case kindGrant:
		f.length, f.key, f.rights = le.Uint64(b), Key{le.Uint64(b[8:]), le.Uint64(b[16:])}, region.Access(b[24])
	case kindMessage, kindDeny:
		f.body = b
	}
	return f, nil
}
