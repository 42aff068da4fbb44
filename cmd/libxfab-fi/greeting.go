//go:build provider

package main

import (
	"encoding/binary"
	"net/netip"

	"github.com/xfab-io/xfab/rma"
)

// A greeting is what each side of a connection says first: the dialer as its
// hello, the listener as its reply.
type greeting struct {
	connected bool           // the sender is an FI_EP_MSG endpoint
	id        uint64         // random for each endpoint, so that a restart shows
	from, to  netip.AddrPort // the sender's name, and the one that it dialed
	directory rma.Key        // where the sender lists its regions; zero if it serves none
	data      []byte         // of fi_connect or fi_accept
}

const greetingMagic = "xfab-fi\x01" // the last byte is the version

// greetingHeader is the fixed part of a greeting, little-endian. The data follows it.
type greetingHeader struct {
	Magic     [len(greetingMagic)]byte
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

func (g greeting) marshal() []byte {
	h := greetingHeader{Connected: g.connected, ID: g.id, From: pack(g.from), To: pack(g.to)}
	copy(h.Magic[:], greetingMagic)
	_, _ = g.directory.AppendBinary(h.Directory[:0])
	b, _ := binary.Append(nil, binary.LittleEndian, h) // fails only for a type of no fixed size
	return append(b, g.data...)
}

// parseGreeting reads the greeting of a peer, whose endpoint must be of the same type.
func parseGreeting(b []byte, connected bool) (greeting, error) {
	var h greetingHeader
	n, err := binary.Decode(b, binary.LittleEndian, &h)
	g := greeting{connected: h.Connected, id: h.ID, from: h.From.unpack(), to: h.To.unpack(), data: b[n:]}
	if err != nil || string(h.Magic[:]) != greetingMagic || len(g.data) > maxCMData ||
		g.directory.UnmarshalBinary(h.Directory[:]) != nil {
		return g, refuse(eConnRefused, "only one side is this version of the libfabric provider; check the address")
	}
	if g.connected != connected {
		return g, refuse(eConnRefused, "one side is an FI_EP_RDM endpoint and the other FI_EP_MSG; check the address")
	}
	return g, nil
}
