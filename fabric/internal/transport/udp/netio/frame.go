package netio

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// Header sizes, and the field values that say what follows.
const (
	ethernetSize = 14
	ipv4Size     = 20
	ipv6Size     = 40
	udpSize      = 8

	etherTypeIPv4 = 0x0800
	etherTypeIPv6 = 0x86DD
	protocolUDP   = 17

	dontFragment = 0x4000
	// fragmentBits are the offset and the more-fragments flag.
	fragmentBits = 0x3FFF
	// maxDatagram is the longest UDP payload, or GSO batch of them, in either family.
	maxDatagram = 0xFFFF - ipv6Size - udpSize
)

var be = binary.BigEndian

type mac [6]byte

// overhead is what IP and UDP add to a payload for addr.
func overhead(addr netip.Addr) int {
	if addr.Is4() {
		return ipv4Size + udpSize
	}
	return ipv6Size + udpSize
}

// A template is the headers of a route's frames, but for lengths and checksums.
type template struct {
	bytes [ethernetSize + ipv6Size + udpSize]byte
	size  int
	// sum covers the constant part of the IPv4 header's checksum, or of UDP's over IPv6.
	sum uint64
}

// newTemplate takes the headers of a frame as the kernel sent it, and returns its
// addresses. It reports false unless it has just Ethernet, IP and UDP before size bytes.
func newTemplate(frame []byte, size int) (t template, from, to netip.AddrPort, ok bool) {
	if t.size = len(frame) - size; t.size < ethernetSize+ipv4Size+udpSize || t.size > len(t.bytes) {
		return template{}, from, to, false
	}
	copy(t.bytes[:], frame[:t.size])
	ip, udp := t.bytes[ethernetSize:t.size], t.bytes[t.size-udpSize:t.size]
	clear(udp[4:])
	var addresses []byte
	switch kind := be.Uint16(frame[12:]); {
	case kind == etherTypeIPv4 && len(ip) == ipv4Size+udpSize && ip[0] == 4<<4|ipv4Size/4 && ip[9] == protocolUDP:
		clear(ip[2:6]) // the length, and the id, which only fragments need
		clear(ip[10:12])
		be.PutUint16(ip[6:], dontFragment)
		addresses, t.sum = ip[12:ipv4Size], uint64(checksum(ip[:ipv4Size]))
	case kind == etherTypeIPv6 && len(ip) == ipv6Size+udpSize && ip[6] == protocolUDP:
		clear(ip[4:6])
		addresses, t.sum = ip[8:ipv6Size], uint64(checksum(ip[8:]))+protocolUDP
	default:
		return template{}, from, to, false
	}
	source, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
	destination, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
	return t, netip.AddrPortFrom(source, be.Uint16(udp)), netip.AddrPortFrom(destination, be.Uint16(udp[2:])), true
}

func (t *template) nextHop() mac { return mac(t.bytes[:]) }

func (t *template) hopLimit() uint8 {
	if t.size == len(t.bytes) {
		return t.bytes[ethernetSize+7]
	}
	return t.bytes[ethernetSize+8]
}

// finish writes the headers in front of the payload that frame already holds.
func (t *template) finish(frame []byte) {
	const size4, size6 = ethernetSize + ipv4Size + udpSize, ethernetSize + ipv6Size + udpSize
	length := uint16(len(frame) - t.size + udpSize)
	if t.size == size4 {
		// IPv4 lets UDP go without a checksum, and the payload carries its own.
		h := (*[size4]byte)(frame)
		*h = [size4]byte(t.bytes[:])
		be.PutUint16(h[ethernetSize+2:], length+ipv4Size)
		be.PutUint16(h[ethernetSize+10:], ^fold(t.sum+uint64(length)+ipv4Size))
		be.PutUint16(h[size4-4:], length)
		return
	}
	h := (*[size6]byte)(frame)
	*h = t.bytes
	be.PutUint16(h[ethernetSize+4:], length)
	be.PutUint16(h[size6-4:], length)
	sum := ^fold(t.sum + 2*uint64(length) + uint64(checksum(frame[size6:])))
	if sum == 0 {
		sum = 0xFFFF // zero would mean that there is none
	}
	be.PutUint16(h[size6-2:], sum)
}

// parseFrame fills in a from a frame that should be UDP for port. It does not
// verify UDP's checksum, which a virtual device leaves unfinished.
func parseFrame(frame []byte, port uint16, a *Arrival) drop {
	if len(frame) < ethernetSize+ipv4Size+udpSize {
		return dropMalformed
	}
	var from netip.Addr
	var udp []byte
	switch ip := frame[ethernetSize:]; be.Uint16(frame[12:]) {
	case etherTypeIPv4:
		header, total := int(ip[0]&0xF)*4, int(be.Uint16(ip[2:]))
		if ip[0]>>4 != 4 || header < ipv4Size || total < header+udpSize || total > len(ip) ||
			be.Uint16(ip[6:])&fragmentBits != 0 || ip[9] != protocolUDP || checksum(ip[:header]) != 0xFFFF {
			return dropMalformed
		}
		// No host sends from 0/8, loopback, multicast or broadcast.
		if first := ip[12]; first == 0 || first == 127 || first>>4 == 0xE || be.Uint32(ip[12:]) == 0xFFFFFFFF {
			return dropMalformed
		}
		from, a.Local, udp = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:])), ip[header:total]
	case etherTypeIPv6:
		total := ipv6Size + int(be.Uint16(ip[4:]))
		if ip[0]>>4 != 6 || total < ipv6Size+udpSize || total > len(ip) || ip[6] != protocolUDP {
			return dropMalformed
		}
		// Nor from multicast or ::/64, which holds loopback and mapped IPv4.
		if ip[8] == 0xFF || be.Uint64(ip[8:]) == 0 {
			return dropMalformed
		}
		from, a.Local, udp = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:])), ip[ipv6Size:total]
	default:
		return dropMalformed
	}
	fromPort, length := be.Uint16(udp), int(be.Uint16(udp[4:]))
	if fromPort == 0 || length <= udpSize || length > len(udp) {
		return dropMalformed
	}
	if be.Uint16(udp[2:]) != port {
		return dropNotOurs
	}
	a.Data, a.Segment = udp[udpSize:length:length], length-udpSize
	a.Remote, a.XDP, a.Ring, a.ICMP = netip.AddrPortFrom(from, fromPort), true, false, nil
	return kept
}

// checksum is the ones' complement sum of b's big-endian 16-bit words. That sum
// is the same in either byte order but for a final swap (RFC 1071).
func checksum(b []byte) uint16 {
	le := binary.LittleEndian
	var sum, carry uint64
	for ; len(b) >= 64; b = b[64:] {
		sum, carry = bits.Add64(sum, le.Uint64(b[0:]), 0)
		sum, carry = bits.Add64(sum, le.Uint64(b[8:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[16:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[24:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[32:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[40:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[48:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[56:]), carry)
		sum, carry = bits.Add64(sum, 0, carry)
		sum += carry
	}
	sum = sum>>32 + sum&0xFFFFFFFF
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(le.Uint32(b))
	}
	for i, last := range b {
		sum += uint64(last) << (8 * i)
	}
	return bits.ReverseBytes16(fold(sum))
}

// fold reduces a sum to 16 bits, adding the carries back in.
func fold(sum uint64) uint16 {
	half := uint32((sum + bits.RotateLeft64(sum, 32)) >> 32)
	return uint16((half + bits.RotateLeft32(half, 16)) >> 16)
}
