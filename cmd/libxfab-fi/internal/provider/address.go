//go:build provider

package provider

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

func checkDialable(addr netip.AddrPort) error {
	if !addr.IsValid() || addr.Port() == 0 || addr.Addr().IsUnspecified() || addr.Addr().IsMulticast() {
		return fi.Errorf(fi.ErrInvalid, "%v is not the address of an endpoint; pass what fi_getname gave, in the domain's format", addr)
	}
	return nil
}

const maxAddresses = 1 << 20

// An AddressVector numbers addresses from 0, as FI_AV_TABLE demands and FI_AV_MAP allows.
type AddressVector struct {
	domain    *Domain
	endpoints map[*Endpoint]bool
	names     []netip.AddrPort            // by index; the zero value if removed
	indexes   map[netip.AddrPort][]uint64 // an address may be inserted twice
	free      []uint64                    // removed indexes, highest first unless unsorted
	unsorted  bool
}

func NewAddressVector(d *Domain) *AddressVector {
	d.users.Add(1)
	return &AddressVector{domain: d, endpoints: map[*Endpoint]bool{}, indexes: map[netip.AddrPort][]uint64{}}
}

// IPv6 reports the family of the addresses.
func (av *AddressVector) IPv6() bool { return av.domain.ipv6 }

func (av *AddressVector) Insert(name netip.AddrPort) (uint64, error) {
	if err := checkDialable(name); err != nil {
		return fi.NoAddress, err
	}
	if name.Addr().Is6() != av.domain.ipv6 {
		return fi.NoAddress, fi.Errorf(fi.ErrInvalid, "%v is not of the domain's address family", name)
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
		return fi.NoAddress, fi.Errorf(fi.ErrNoSpace, "an address vector holds %d addresses; remove some", maxAddresses)
	default:
		av.names = append(av.names, name)
	}
	av.indexes[name] = append(av.indexes[name], index)
	return index, nil
}

// Remove leaves connections as they are: the other side may still be using them.
func (av *AddressVector) Remove(indexes []uint64) (err error) {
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

func (av *AddressVector) Lookup(index uint64) (netip.AddrPort, error) {
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	return av.name(index)
}

func (av *AddressVector) name(index uint64) (netip.AddrPort, error) {
	if index >= uint64(len(av.names)) || !av.names[index].IsValid() {
		return netip.AddrPort{}, fi.Errorf(fi.ErrInvalid, "address %#x is not in the address vector; insert it first", index)
	}
	return av.names[index], nil
}

func (av *AddressVector) index(name netip.AddrPort) uint64 {
	if indexes := av.indexes[name]; len(indexes) > 0 {
		return indexes[0]
	}
	return fi.NoAddress
}

func (av *AddressVector) Close() error {
	av.domain.mu.Lock()
	defer av.domain.mu.Unlock()
	if len(av.endpoints) > 0 {
		return fi.ErrBusy
	}
	av.domain.users.Add(-1)
	return nil
}
