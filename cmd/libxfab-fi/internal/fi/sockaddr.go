//go:build provider

package fi

import (
	"encoding/binary"
	"net/netip"
	"syscall"
)

// ParseSockaddr reads a sockaddr_in or sockaddr_in6. Anything else gives the zero value.
func ParseSockaddr(b []byte) netip.AddrPort {
	if len(b) < syscall.SizeofSockaddrInet4 {
		return netip.AddrPort{}
	}
	port := binary.BigEndian.Uint16(b[2:])
	switch family := binary.NativeEndian.Uint16(b); {
	case family == syscall.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port)
	case family == syscall.AF_INET6 && len(b) >= syscall.SizeofSockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[8:])), port)
	}
	return netip.AddrPort{}
}

// Sockaddr is the reverse of ParseSockaddr.
func Sockaddr(addr netip.AddrPort) []byte {
	family, size, at := syscall.AF_INET, syscall.SizeofSockaddrInet4, 4
	if addr.Addr().Is6() {
		family, size, at = syscall.AF_INET6, syscall.SizeofSockaddrInet6, 8
	}
	b := make([]byte, size)
	binary.NativeEndian.PutUint16(b, uint16(family))
	binary.BigEndian.PutUint16(b[2:], addr.Port())
	copy(b[at:], addr.Addr().AsSlice())
	return b
}
