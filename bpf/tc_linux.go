package bpf

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// AttachTCX runs the tc program after an interface's other tcx programs, until the result
// is closed or the process ends. Before Linux 6.6 the error is an ebpf.ErrNotSupported.
func (p *Program) AttachTCX(ifindex int) (io.Closer, error) {
	l, err := link.AttachTCX(link.TCXOptions{Interface: ifindex, Program: p.objects.XfabTc, Attach: ebpf.AttachTCXIngress, Anchor: link.Tail()})
	if err != nil {
		return nil, err
	}
	return attached{l}, nil
}

// TCID is the kernel's id of the tc program.
func (p *Program) TCID() ebpf.ProgramID {
	info, err := p.objects.XfabTc.Info()
	if err != nil {
		return 0
	}
	id, _ := info.ID() // every kernel that loads the program tells it
	return id
}

// Our filter is known by its priority and handle.
const (
	lastPriority = 0xFFFF
	filterHandle = 0xFAB0
	// ownsQdisc, in the handle, says that the qdisc was added for the filter.
	ownsQdisc = 1
)

// Filters describes the tc filters below one parent.
type Filters struct {
	// Foreign is whether any is another's, and ForeignLast whether one of those may run after ours.
	Foreign, ForeignLast bool
	// Own is the handle of ours, or zero.
	Own uint32
}

// ReadFilters looks at the filters below a parent, such as netlink.HANDLE_MIN_INGRESS.
func ReadFilters(ifindex int, parent uint32) (f Filters, err error) {
	req := nl.NewNetlinkRequest(unix.RTM_GETTFILTER, unix.NLM_F_DUMP)
	req.AddData(&nl.TcMsg{Ifindex: int32(ifindex), Parent: parent})
	// The library's own list leaves out the filters that it cannot describe.
	found, err := req.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWTFILTER)
	for _, raw := range found {
		switch m := nl.DeserializeTcMsg(raw); {
		case m.Info>>16 != lastPriority:
			f.Foreign = true
		case m.Handle&^ownsQdisc == filterHandle:
			f.Own = m.Handle
		case m.Handle != 0: // which stands for the priority as a whole
			f.Foreign, f.ForeignLast = true, true
		}
	}
	return f, err
}

func clsact(ifindex int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: ifindex, Handle: netlink.MakeHandle(0xFFFF, 0), Parent: netlink.HANDLE_CLSACT}}
}

func filter(ifindex int, handle uint32, fd int) netlink.Filter {
	return &netlink.BpfFilter{Fd: fd, Name: Name, DirectAction: true, FilterAttrs: netlink.FilterAttrs{
		LinkIndex: ifindex, Parent: netlink.HANDLE_MIN_INGRESS, Priority: lastPriority, Handle: handle, Protocol: unix.ETH_P_ALL,
	}}
}

// AddFilter runs the tc program as an interface's last ingress filter, and so after every
// other tc program. The filter stays until RemoveFilter, but does nothing once p is closed
// or the process has ended.
func (p *Program) AddFilter(ifindex int) error {
	if err := p.objects.Running.Put(uint32(0), p.objects.XfabTc); err != nil {
		return err
	}
	handle := uint32(filterHandle | ownsQdisc)
	if err := netlink.QdiscAdd(clsact(ifindex)); errors.Is(err, unix.EEXIST) {
		handle = filterHandle
	} else if err != nil {
		return fmt.Errorf("add the qdisc clsact: %w", err)
	}
	err := netlink.FilterAdd(filter(ifindex, handle, p.objects.XfabFilter.FD()))
	if err != nil && handle&ownsQdisc != 0 {
		_ = netlink.QdiscDel(clsact(ifindex)) // the first error is the one that matters
	}
	return err
}

// RemoveFilter undoes any process's AddFilter, if there was one.
func RemoveFilter(ifindex int) error {
	in, err := ReadFilters(ifindex, netlink.HANDLE_MIN_INGRESS)
	if err != nil || in.Own == 0 {
		return err
	}
	out, err := ReadFilters(ifindex, netlink.HANDLE_MIN_EGRESS)
	if err == nil && in.Own&ownsQdisc != 0 && !in.Foreign && !out.Foreign {
		return netlink.QdiscDel(clsact(ifindex))
	}
	return cmp.Or(netlink.FilterDel(filter(ifindex, in.Own, -1)), err)
}
