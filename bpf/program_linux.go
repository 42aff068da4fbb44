package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"
)

const (
	// Name is what the kernel's tools call the program.
	Name = "xfab"
	// MaxQueues is how many of a device's queues can be steered.
	MaxQueues = 256
	// MaxAddresses is how many of the host's addresses can be steered.
	MaxAddresses = 4096
)

// The bits of enum family.
const (
	familyIPv4 = 1 << iota
	familyIPv6
)

// Program is the loaded program and its tables, for one interface. Counters, Share
// and Unshare may be called at any time, and the other methods by one goroutine at a time.
type Program struct {
	objects   xdpObjects
	addresses map[netip.Addr]bool
	shortcuts [256]xdpShortcut
}

// Load loads the program, with empty tables. It needs CAP_BPF and CAP_NET_ADMIN.
func Load() (*Program, error) {
	p := &Program{addresses: map[netip.Addr]bool{}}
	if err := loadXdpObjects(&p.objects, nil); err != nil {
		return nil, fmt.Errorf("load the XDP program: %w", err)
	}
	if err := p.objects.CrcTables.Put(uint32(0), newCRCTable()); err != nil {
		return nil, errors.Join(fmt.Errorf("load the XDP program's checksum table: %w", err), p.Close())
	}
	return p, nil
}

// Close unloads the program, once no Link holds it either.
func (p *Program) Close() error { return p.objects.Close() }

// SetHost tells the program the interface's MAC and all the host's addresses.
// Packets for addresses beyond the first MaxAddresses go to the kernel.
func (p *Program) SetHost(mac net.HardwareAddr, addrs []netip.Addr) error {
	if len(mac) != 6 {
		return fmt.Errorf("%q is not an Ethernet address", mac)
	}
	wanted := map[netip.Addr]bool{}
	for _, addr := range addrs[:min(len(addrs), MaxAddresses)] {
		wanted[addr.Unmap().WithZone("")] = true
	}
	for addr := range p.addresses {
		if wanted[addr] {
			continue
		}
		if err := p.objects.Addresses.Delete(addr.As16()); err != nil {
			return fmt.Errorf("stop steering %s: %w", addr, err)
		}
		delete(p.addresses, addr)
	}
	for addr := range wanted {
		if err := p.objects.Addresses.Put(addr.As16(), [6]byte(mac)); err != nil {
			return fmt.Errorf("steer %s: %w", addr, err)
		}
		p.addresses[addr] = true
	}
	return p.setShortcuts(newMAC(mac))
}

// setShortcuts gives each last byte to the lowest global address that ends in it.
func (p *Program) setShortcuts(mac xdpMac) error {
	var wanted [len(p.shortcuts)]xdpShortcut
	for _, addr := range slices.SortedFunc(maps.Keys(p.addresses), netip.Addr.Compare) {
		if last := addr.As16()[15]; wanted[last] == (xdpShortcut{}) && addr.IsGlobalUnicast() {
			wanted[last] = xdpShortcut{Address: newAddress(addr), Mac: mac}
		}
	}
	for i := range wanted {
		if wanted[i] == p.shortcuts[i] {
			continue
		}
		if err := p.objects.Shortcuts.Put(uint32(i), &wanted[i]); err != nil {
			return fmt.Errorf("steer the addresses that end in %d: %w", i, err)
		}
		p.shortcuts[i] = wanted[i]
	}
	return nil
}

func newAddress(addr netip.Addr) (a xdpAddress) {
	bytes := addr.As16()
	for i := range a.Word {
		a.Word[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	return a
}

func newMAC(mac net.HardwareAddr) (m xdpMac) {
	for i := range m.Word {
		m.Word[i] = binary.NativeEndian.Uint16(mac[2*i:])
	}
	return m
}

// Binding is what a UDP socket is bound to.
type Binding struct {
	// Addr is the address and port. An unspecified address stands for all of the host's.
	Addr netip.AddrPort
	// DualStack is whether the unspecified IPv6 address includes IPv4.
	DualStack bool
}

// Steer sends a queue's packets for b, in frames of up to maxFrame bytes, to
// the AF_XDP socket that is bound to that queue. owner is any number, under
// which Share finds the memory that those packets may reach.
func (p *Program) Steer(queue, socket int, b Binding, maxFrame int, owner uint32) error {
	addr := b.Addr.Addr().Unmap()
	claim := xdpClaim{
		Address:  newAddress(addr),
		Port:     binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, b.Addr.Port())),
		MaxFrame: uint16(min(maxFrame, 1<<16-1)),
		Families: familyIPv6,
		Owner:    owner,
	}
	if addr.IsUnspecified() {
		claim.AnyAddress = 1
	}
	if addr.Is4() {
		claim.Families = familyIPv4
	} else if b.DualStack && addr.IsUnspecified() {
		claim.Families |= familyIPv4
	}
	// The program can see a claim half written, so the socket comes last and goes first.
	err := p.objects.Claims.Put(uint32(queue), claim)
	if err == nil {
		err = p.objects.Sockets.Put(uint32(queue), uint32(socket))
	}
	if err != nil {
		return fmt.Errorf("steer queue %d: %w", queue, err)
	}
	return nil
}

// Unsteer leaves a queue's packets to the kernel.
func (p *Program) Unsteer(queue int) error {
	err := p.objects.Sockets.Delete(uint32(queue))
	if err == nil || errors.Is(err, ebpf.ErrKeyNotExist) {
		err = p.objects.Claims.Put(uint32(queue), xdpClaim{})
	}
	if err != nil {
		return fmt.Errorf("stop steering queue %d: %w", queue, err)
	}
	return nil
}

// Counters returns the counts since Load.
func (p *Program) Counters() (Counters, error) {
	var c Counters
	for outcome, total := range map[xdpOutcome]*uint64{
		xdpOutcomeREDIRECTED:  &c.Redirected,
		xdpOutcomeANSWERED:    &c.Answered,
		xdpOutcomeFOREIGN:     &c.Foreign,
		xdpOutcomeKERNEL_LANE: &c.KernelLane,
		xdpOutcomeOTHER_HOST:  &c.OtherHost,
		xdpOutcomeUNCLAIMED:   &c.Unclaimed,
		xdpOutcomeTOO_LONG:    &c.TooLong,
	} {
		var perCPU []uint64
		if err := p.objects.Counters.Lookup(outcome, &perCPU); err != nil {
			return Counters{}, fmt.Errorf("read the XDP program's counters: %w", err)
		}
		for _, n := range perCPU {
			*total += n
		}
	}
	return c, nil
}
