package netio

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/host/netmon"
)

// rereadAfter is the wait before interfaces that could not be read are tried again.
const rereadAfter = 200 * time.Millisecond

// monitor keeps a snapshot of the host's interfaces and addresses. Routes and
// neighbours are not followed: each keepalive shows what the kernel makes of them.
type monitor struct {
	host    atomic.Pointer[host]
	tables  *netlink.Handle
	sockets *nl.NetlinkSocket // sock_diag, or nil if the kernel has none
	changes *netmon.Monitor
	stop    chan struct{}
	running sync.WaitGroup
}

func newMonitor() (_ *monitor, err error) {
	m := &monitor{stop: make(chan struct{})}
	if m.tables, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return nil, transport.SystemFault("open a netlink socket", err)
	}
	if m.changes, err = netmon.Links(); err != nil {
		m.close()
		return nil, transport.SystemFault("follow the interfaces", err)
	}
	h, err := readHost(m.tables)
	if err != nil {
		m.close()
		return nil, err
	}
	m.host.Store(h)
	m.sockets, _ = nl.Subscribe(unix.NETLINK_SOCK_DIAG) // without it, a dead neighbour takes PeerTimeout to notice
	return m, nil
}

// start calls changed after each new snapshot.
func (m *monitor) start(changed func()) {
	m.running.Go(func() {
		for retry := (<-chan time.Time)(nil); ; {
			select {
			case <-m.stop:
				return
			case <-m.changes.C:
			case <-retry:
			}
			h, err := readHost(m.tables)
			if err != nil {
				retry = time.After(rereadAfter)
				continue
			}
			m.host.Store(h)
			changed()
		}
	})
}

func (m *monitor) close() {
	close(m.stop)
	m.running.Wait()
	m.changes.Close()
	m.tables.Close()
	if m.sockets != nil {
		m.sockets.Close()
	}
}

// dump repeats a netlink dump that a change has interrupted. If changes keep
// coming, it makes do: their notices bring another.
func dump[T any](list func() ([]T, error)) (all []T, err error) {
	for range 3 {
		if all, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			return all, err
		}
	}
	return all, nil
}

// readHost reads every interface and address.
func readHost(tables *netlink.Handle) (*host, error) {
	links, err := dump(tables.LinkList)
	if err != nil {
		return nil, transport.SystemFault("list the interfaces", err)
	}
	addrs, err := dump(func() ([]netlink.Addr, error) { return tables.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, transport.SystemFault("list the addresses", err)
	}
	h := &host{
		interfaces: map[int]iface{}, addresses: map[netip.Addr]int{}, subnets: map[netip.Prefix]int{},
		broadcasts: map[netip.Addr]bool{netip.AddrFrom4([4]byte{255, 255, 255, 255}): true},
	}
	for _, link := range links {
		a := link.Attrs()
		i := iface{index: a.Index, mtu: a.MTU, name: a.Name, kind: link.Type(), flags: a.RawFlags, ethernet: a.EncapType == "ether"}
		copy(i.mac[:], a.HardwareAddr)
		h.interfaces[i.index] = i
	}
	for _, link := range links {
		if master, ok := h.interfaces[link.Attrs().MasterIndex]; ok {
			port := h.interfaces[link.Attrs().Index]
			port.member = master.kind
			master.ports, master.uplink = true, master.uplink || port.kind != "veth" && port.kind != "tuntap"
			h.interfaces[port.index], h.interfaces[master.index] = port, master
		}
	}
	for _, a := range addrs {
		if ip, ok := netip.AddrFromSlice(a.IP); ok && a.Flags&unix.IFA_F_DADFAILED == 0 {
			bits, _ := a.Mask.Size()
			h.addresses[ip.Unmap()], h.subnets[netip.PrefixFrom(ip.Unmap(), bits).Masked()] = a.LinkIndex, a.LinkIndex
			if ip = ip.Unmap(); ip.Is4() && bits < 31 {
				all := be.AppendUint32(nil, be.Uint32(ip.AsSlice())|^uint32(0)>>bits)
				h.broadcasts[netip.AddrFrom4([4]byte(all))] = true
			}
		}
	}
	return h, nil
}
