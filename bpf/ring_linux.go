package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A ring's size is a power of two between these.
const (
	MinRing = 256 << 10
	MaxRing = 4 << 20
)

// NewRing returns the descriptor of a ring buffer that any holder can map, and
// that AddRing accepts. It needs CAP_BPF.
func NewRing(size int) (fd int, err error) {
	m, err := ebpf.NewMap(&ebpf.MapSpec{Name: "xfab_ring", Type: ebpf.RingBuf, MaxEntries: uint32(size)})
	if err != nil {
		return -1, fmt.Errorf("make a ring of %d KiB: %w", size>>10, err)
	}
	defer m.Close()
	return unix.FcntlInt(uintptr(m.FD()), unix.F_DUPFD_CLOEXEC, 0)
}

// AddRing gives an owner its ring, until Unshare. It takes milliseconds.
func (p *Program) AddRing(owner uint32, ring int) error {
	if err := p.objects.Rings.Put(owner, uint32(ring)); err != nil {
		return fmt.Errorf("give a ring to the program: %w", err)
	}
	return nil
}

// keys are b's entries in the table of ports.
func (b Binding) keys() (keys []xdpPortKey) {
	addr := b.Addr.Addr().Unmap()
	key := xdpPortKey{Port: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, b.Addr.Port()))}
	if bytes := addr.As16(); !addr.IsUnspecified() {
		for i := range key.Address.Word {
			key.Address.Word[i] = binary.NativeEndian.Uint32(bytes[4*i:])
		}
	}
	if key.Family = familyIPv4; addr.Is4() || b.DualStack && addr.IsUnspecified() {
		keys = append(keys, key)
	}
	if key.Family = familyIPv6; addr.Is6() {
		keys = append(keys, key)
	}
	return keys
}

// SteerToRing sends the packets for b to the owner's ring, unless they arrive on a queue that is steered for b.
func (p *Program) SteerToRing(b Binding, owner uint32) error {
	for _, key := range b.keys() {
		if err := p.objects.Ports.Put(key, xdpPortOwner{Owner: owner}); err != nil {
			return fmt.Errorf("steer %v to its ring: %w", b.Addr, err)
		}
	}
	return nil
}

// UnsteerRing undoes SteerToRing, unless another owner has b by now.
func (p *Program) UnsteerRing(b Binding, owner uint32) error {
	for _, key := range b.keys() {
		var entry xdpPortOwner
		err := p.objects.Ports.Lookup(key, &entry)
		if err == nil && entry.Owner == owner {
			err = p.objects.Ports.Delete(key)
		}
		if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return fmt.Errorf("stop steering %v to its ring: %w", b.Addr, err)
		}
	}
	return nil
}

// RingOverflows counts the packets for b that found its ring full, and went to the kernel.
func (p *Program) RingOverflows(b Binding) (n uint64) {
	for _, key := range b.keys() {
		var entry xdpPortOwner
		_ = p.objects.Ports.Lookup(key, &entry) // zero, once it is not steered
		n += entry.Overflows
	}
	return n
}
