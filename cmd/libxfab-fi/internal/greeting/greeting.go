//go:build provider

// Package greeting is the format of what two provider endpoints tell each other as they connect.
package greeting

import (
	"encoding/binary"
	"net/netip"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/rma"
)

// A Greeting is what each side of a connection says first: the dialer as its
// hello, the listener as its reply or answer.
type Greeting struct {
	Connected bool           // the sender is an FI_EP_MSG endpoint
	ID        uint64         // random for each endpoint, so that a restart shows
	From, To  netip.AddrPort // the sender's name, and the one that it dialed
	Directory rma.Key        // where the sender lists its regions; zero if it serves none
	Data      []byte         // of fi_connect or fi_accept
}

const magic = "xfab-fi\x03" // the last byte is the version

// header is the fixed part of a greeting, little-endian. The data follows it.
type header struct {
	Magic     [len(magic)]byte
	Connected bool
	ID        uint64
	From, To  packedAddr
	Directory [rma.KeySize]byte
}

type packedAddr struct {
	IP   [16]byte
	Port uint16
}

func pack(a netip.AddrPort) packedAddr { return packedAddr{a.Addr().As16(), a.Port()} }

func (p packedAddr) unpack() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(p.IP).Unmap(), p.Port)
}

// Marshal returns the bytes that Parse reads.
func (g Greeting) Marshal() []byte {
	h := header{Connected: g.Connected, ID: g.ID, From: pack(g.From), To: pack(g.To)}
	copy(h.Magic[:], magic)
	_, _ = g.Directory.AppendBinary(h.Directory[:0])
	b, _ := binary.Append(nil, binary.LittleEndian, h) // fails only for a type of no fixed size
	return append(b, g.Data...)
}

// Parse reads the greeting of a peer, whose endpoint must be of the same type.
func Parse(b []byte, connected bool) (Greeting, error) {
	var h header
	n, err := binary.Decode(b, binary.LittleEndian, &h)
	g := Greeting{Connected: h.Connected, ID: h.ID, From: h.From.unpack(), To: h.To.unpack(), Data: b[n:]}
	if err != nil || string(h.Magic[:]) != magic || len(g.Data) > fi.MaxCMData ||
		g.Directory.UnmarshalBinary(h.Directory[:]) != nil {
		return g, fi.Errorf(fi.ErrConnRefused, "only one side is this version of the libfabric provider; check the address")
	}
	if g.Connected != connected {
		return g, fi.Errorf(fi.ErrConnRefused, "one side is an FI_EP_RDM endpoint and the other FI_EP_MSG; check the address")
	}
	return g, nil
}
