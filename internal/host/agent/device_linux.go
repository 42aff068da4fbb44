package agent

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
)

// Device describes an interface.
type Device struct {
	Name, Driver string
	Index, MTU   int
	// MAC is nil if the interface has no Ethernet header.
	MAC net.HardwareAddr
	// Up is whether it is up and has a carrier.
	Up bool
	// Queues counts the receive queues in use.
	Queues int
	// Master is the index of the bridge or bond that it belongs to, or zero.
	Master int
	// Kind is the driver's class, such as "veth" or "bridge", and MasterKind that of Master.
	Kind, MasterKind string
	// Program is the id of the attached XDP program, or zero.
	Program  uint32
	Features Features

	channels channels
	rxRing   int
}

// Devices lists the interfaces of the calling thread's network namespace.
func Devices() ([]Device, error) {
	links, err := consistently(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the interfaces: %w", err)
	}
	devices := make([]Device, len(links))
	for i, link := range links {
		devices[i] = describe(link)
	}
	return devices, nil
}

// FindDevice describes the interface of that name, or says which there are.
func FindDevice(name string) (Device, error) {
	if link, err := netlink.LinkByName(name); err == nil && name != "" {
		return describe(link), nil
	}
	devices, err := Devices()
	if err != nil {
		return Device{}, err
	}
	var names []string
	for _, d := range devices {
		if d.MAC != nil {
			names = append(names, d.Name)
		}
	}
	const mostNames = 8
	switch {
	case len(names) == 0:
		return Device{}, fmt.Errorf("there is no interface %q, nor any Ethernet interface in this network namespace", name)
	case len(names) > mostNames:
		names = append(names[:mostNames], "or another that 'xfab up' lists")
	}
	return Device{}, fmt.Errorf("there is no interface %q: use %s", name, strings.Join(names, ", "))
}

func describe(link netlink.Link) Device {
	a := link.Attrs()
	c := channelsOf(a.Name)
	d := Device{
		Name: a.Name, Index: a.Index, MTU: a.MTU, Master: a.MasterIndex,
		Kind:   link.Type(),
		Driver: cmp.Or(driverName(a.Name), link.Type()),
		Up:     a.RawFlags&unix.IFF_UP != 0 && a.RawFlags&unix.IFF_LOWER_UP != 0,
		Queues: min(cmp.Or(int(c.rx+c.combined), a.NumRxQueues, 1), bpf.MaxQueues),

		Features: featuresOf(a.Index), channels: c, rxRing: receiveRing(a.Name),
	}
	if a.EncapType == "ether" {
		// The library leaves out an address of all zeros.
		d.MAC = make(net.HardwareAddr, 6)
		copy(d.MAC, a.HardwareAddr)
	}
	if a.MasterIndex != 0 {
		if master, err := netlink.LinkByIndex(a.MasterIndex); err == nil {
			d.MasterKind = master.Type()
		}
	}
	if a.Xdp != nil {
		d.Program = a.Xdp.ProgId
	}
	return d
}

// Stacked is whether devices of that kind stand above others. AF_XDP would bypass
// what they do, so they get the tc program, and their ports none.
func Stacked(kind string) bool {
	return slices.Contains([]string{"bridge", "vlan", "bond", "team", "openvswitch"}, kind)
}

// ProgramName describes the attached XDP program, as well as the caller may know it.
func (d Device) ProgramName() string {
	if name := bpf.NameOf(d.Program); name != "" {
		return fmt.Sprintf("%q (id %d)", name, d.Program)
	}
	return fmt.Sprintf("id %d", d.Program)
}

// consistently repeats a netlink dump that a change has interrupted.
func consistently[T any](dump func() ([]T, error)) (all []T, err error) {
	for range 10 {
		if all, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return all, err
}

// KernelAtLeast is whether this is Linux major.minor or later.
func KernelAtLeast(major, minor int) bool {
	var gotMajor, gotMinor int
	_, _ = fmt.Sscanf(KernelRelease(), "%d.%d", &gotMajor, &gotMinor) // what does not parse counts as old
	return gotMajor > major || gotMajor == major && gotMinor >= minor
}

// KernelRelease is what "uname -r" prints.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}
