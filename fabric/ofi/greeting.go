//go:build ofi && linux && cgo

package ofi

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

var le = binary.LittleEndian

// A greeting is what each side of a bootstrap connection sends, the dialer first:
//
//	0  "xfab-ofi"
//	8  version: the dialer's newest, or the one that the listener chose
//	9  verdict: the listener's; 0 from the dialer
//	10 flags
//	11 length of the provider's name
//	12 length of the fabric address
//	13 link id, 8 bytes, little-endian: what packets to this side begin with
//	21 the dialer's gni cookie or cxi VNI, 4 bytes, little-endian
//	25 the provider's name, then the fabric address
//
// Every later byte on the connection is a doorbell.
type greeting struct {
	version uint8
	verdict verdict
	flags   uint8
	id      uint64
	cookie  uint32
	title   string
	name    []byte
}

const (
	greetingMagic = "xfab-ofi"
	greetingSize  = 25
	version       = rdma.Version

	// flagDoorbell says that the sender cannot sleep on its provider.
	flagDoorbell = 1
	// flagCookie says that the cookie is known.
	flagCookie = 2
	// flagProbe asks whether the listener still has the link with this id. It answers only if so.
	flagProbe = 4
)

// verdict is a listener's answer. The values are on the wire.
type verdict uint8

const (
	welcome       verdict = 0
	wrongVersion  verdict = 1
	wrongProvider verdict = 2
	wrongCookie   verdict = 3
	notListening  verdict = 4
	noRoom        verdict = 5
	badAddress    verdict = 6
)

var errNoGreeting = errors.New("no greeting")

func (g *greeting) encode() []byte {
	b := append([]byte(greetingMagic), g.version, byte(g.verdict), g.flags, byte(len(g.title)), byte(len(g.name)))
	b = le.AppendUint32(le.AppendUint64(b, g.id), g.cookie)
	return append(append(b, g.title...), g.name...)
}

func readGreeting(r io.Reader) (greeting, error) {
	var head [greetingSize]byte
	if _, err := io.ReadFull(r, head[:len(greetingMagic)]); err != nil {
		return greeting{}, err
	}
	if string(head[:len(greetingMagic)]) != greetingMagic {
		return greeting{}, errNoGreeting
	}
	if _, err := io.ReadFull(r, head[len(greetingMagic):]); err != nil {
		return greeting{}, err
	}
	titleSize, nameSize := int(head[11]), int(head[12])
	rest := make([]byte, titleSize+nameSize)
	if _, err := io.ReadFull(r, rest); err != nil {
		return greeting{}, err
	}
	return greeting{
		version: head[8], verdict: verdict(head[9]), flags: head[10], id: le.Uint64(head[13:]), cookie: le.Uint32(head[21:]),
		title: string(rest[:titleSize]), name: rest[titleSize:],
	}, nil
}
