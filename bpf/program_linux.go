package bpf

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"
)

const (
	// Name is what the kernel's tools call the program.
	Name = "xfab"
	// MaxQueues is how many of a device's queues can be steered.
	MaxQueues = 256
)

// The bits of enum family.
const (
	familyIPv4 = 1 << iota
	familyIPv6
)

// Program is the loaded program and its tables, for one interface. Counters, Share,
// AddRing and Unshare may be called at any time, and the other methods by one goroutine at a time.
type Program struct{ objects xdpObjects }

// Load loads the program, with empty tables. It needs CAP_BPF and CAP_NET_ADMIN.
func Load() (*Program, error) {
	p := new(Program)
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
	claim := xdpClaim{MaxFrame: uint16(min(maxFrame, 1<<16-1)), Owner: owner}
	for _, key := range b.keys() {
		claim.Address.Word, claim.Port = key.Address.Word, key.Port
		claim.Families |= uint8(key.Family)
	}
	if b.Addr.Addr().Unmap().IsUnspecified() {
		claim.AnyAddress = 1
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
		xdpOutcomeRING:        &c.Ring,
		xdpOutcomeRING_FULL:   &c.RingFull,
		xdpOutcomeANSWERED:    &c.Answered,
		xdpOutcomeFOREIGN:     &c.Foreign,
		xdpOutcomeKERNEL_LANE: &c.KernelLane,
		xdpOutcomeOTHER_HOST:  &c.OtherHost,
		xdpOutcomeUNCLAIMED:   &c.Unclaimed,
		xdpOutcomeUNLEASED:    &c.Unleased,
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
