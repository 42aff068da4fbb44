//go:build provider

package main

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"syscall"
)

// parseSockaddr reads a sockaddr_in or sockaddr_in6. Anything else gives the zero value.
func parseSockaddr(b []byte) netip.AddrPort {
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

func sockaddr(addr netip.AddrPort) []byte {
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

func checkDialable(addr netip.AddrPort) error {
	if !addr.IsValid() || addr.Port() == 0 || addr.Addr().IsUnspecified() || addr.Addr().IsMulticast() {
		return refuse(eInvalid, "%v is not the address of an endpoint; pass what fi_getname gave, in the domain's format", addr)
	}
	return nil
}

const maxAddresses = 1 << 20

// An addressVector numbers addresses from 0, as FI_AV_TABLE demands and FI_AV_MAP allows.
type addressVector struct {
	domain    *domain
	endpoints map[*endpoint]bool
	names     []netip.AddrPort            // by index; the zero value if removed
	indexes   map[netip.AddrPort][]uint64 // an address may be inserted twice
	free      []uint64                    // removed indexes, highest first unless unsorted
	unsorted  bool
}

func newAddressVector(d *domain) *addressVector {
	d.users.Add(1)
	return &addressVector{domain: d, endpoints: map[*endpoint]bool{}, indexes: map[netip.AddrPort][]uint64{}}
}

func (av *addressVector) insert(name netip.AddrPort) (uint64, error) {
	if err := checkDialable(name); err != nil {
		return noAddress, err
	}
	if name.Addr().Is6() != av.domain.ipv6 {
		return noAddress, refuse(eInvalid, "%v is not of the domain's address family", name)
	}
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	if av.unsorted {
		slices.SortFunc(av.free, func(a, b uint64) int { return cmp.Compare(b, a) })
		av.unsorted = false
	}
	index := uint64(len(av.names))
	switch last := len(av.free) - 1; {
	case last >= 0:
		index, av.free = av.free[last], av.free[:last]
		av.names[index] = name
	case index == maxAddresses:
		return noAddress, refuse(eNoSpace, "an address vector holds %d addresses; remove some", maxAddresses)
	default:
		av.names = append(av.names, name)
	}
	av.indexes[name] = append(av.indexes[name], index)
	return index, nil
}

// remove leaves connections as they are: the other side may still be using them.
func (av *addressVector) remove(indexes []uint64) (err error) {
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	for _, index := range indexes {
		name, bad := av.name(index)
		if bad != nil {
			err = bad
			continue
		}
		av.names[index] = netip.AddrPort{}
		if av.indexes[name] = slices.DeleteFunc(av.indexes[name], func(i uint64) bool { return i == index }); len(av.indexes[name]) == 0 {
			delete(av.indexes, name)
		}
		av.free, av.unsorted = append(av.free, index), true
		for e := range av.endpoints {
			e.forgetIndex(index, name)
		}
	}
	return err
}

func (av *addressVector) lookup(index uint64) (netip.AddrPort, error) {
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	return av.name(index)
}

func (av *addressVector) name(index uint64) (netip.AddrPort, error) {
	if index >= uint64(len(av.names)) || !av.names[index].IsValid() {
		return netip.AddrPort{}, refuse(eInvalid, "address %#x is not in the address vector; insert it first", index)
	}
	return av.names[index], nil
}

func (av *addressVector) index(name netip.AddrPort) uint64 {
	if indexes := av.indexes[name]; len(indexes) > 0 {
		return indexes[0]
	}
	return noAddress
}

func (av *addressVector) close() error {
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	if len(av.endpoints) > 0 {
		return eBusy
	}
	av.domain.users.Add(-1)
	return nil
}
