package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
)

// trafficControl says what on an interface must see each packet that leaves, and
// each that arrives. Empty means nothing. A filter on arrivals may be a firewall
// or a policer, so it counts as much as one on departures.
type trafficControl struct {
	Egress, Ingress string `json:",omitempty"`
	// Shared is whether other programs or filters run before our tc program.
	Shared bool `json:",omitempty"`
}

func (t trafficControl) or(other trafficControl) trafficControl {
	return trafficControl{Egress: cmp.Or(t.Egress, other.Egress), Ingress: cmp.Or(t.Ingress, other.Ingress)}
}

// plainQdiscs only queue what the device cannot take yet. Any other may shape.
var plainQdiscs = []string{"noqueue", "noop", "mq", "pfifo_fast", "pfifo", "bfifo", "fq", "fq_codel", "fq_pie", "codel", "sfq"}

// readQdiscs looks at an interface's qdiscs and their filters.
func readQdiscs(iface netlink.Link) (t trafficControl, err error) {
	name, index := iface.Attrs().Name, iface.Attrs().Index
	qdiscs, err := consistently(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(iface) })
	filters := func(parent uint32, where string) string {
		found, dumpErr := bpf.ReadFilters(index, parent)
		if err = cmp.Or(err, dumpErr); !found.Foreign {
			return ""
		}
		return fmt.Sprintf("%s has a tc filter, which AF_XDP would skip: see 'tc filter show dev %s %s', and remove it if it is not needed", name, name, where)
	}
	for _, q := range qdiscs {
		var found trafficControl
		fq, _ := q.(*netlink.Fq)
		switch attrs := q.Attrs(); {
		case q.Type() == "clsact":
			found = trafficControl{Egress: filters(netlink.HANDLE_MIN_EGRESS, "egress"), Ingress: filters(netlink.HANDLE_MIN_INGRESS, "ingress")}
		case q.Type() == "ingress":
			found.Ingress = filters(netlink.HANDLE_MIN_INGRESS, "ingress")
		case !slices.Contains(plainQdiscs, q.Type()) || fq != nil && fq.FlowMaxRate != 0 && fq.FlowMaxRate != math.MaxUint32:
			found.Egress = fmt.Sprintf("%s shapes what it sends with the qdisc %s, which AF_XDP would skip: if that is not needed, run 'tc qdisc del dev %s root'", name, q.Type(), name)
		case attrs.Handle != 0 || attrs.Parent == netlink.HANDLE_ROOT: // no filter can name another
			found.Egress = filters(attrs.Handle, fmt.Sprintf("parent %x:", attrs.Handle>>16))
		}
		t = t.or(found)
	}
	if err != nil {
		return t, fmt.Errorf("read the qdiscs and filters of %s: %w", name, err)
	}
	return t, nil
}

// readTCX looks at an interface's tcx programs, whose coming raises no netlink notice.
// Those that run before ours, whose id is own, do not count.
func readTCX(d Device, own ebpf.ProgramID) (t trafficControl, err error) {
	programs := func(hook ebpf.AttachType, where string) string {
		found, queryErr := link.QueryPrograms(link.QueryOptions{Target: d.Index, Attach: hook})
		switch {
		case errors.Is(queryErr, unix.EINVAL): // the kernel has no tcx
		case queryErr != nil:
			err = fmt.Errorf("list the tcx programs of %s: %w", d.Name, queryErr)
		case len(found.Programs) == 0:
		case found.Programs[len(found.Programs)-1].ID == own:
			t.Shared = len(found.Programs) > 1
		default:
			return fmt.Sprintf("%s has a tcx %s program, which AF_XDP would skip: see 'bpftool net show dev %s', and stop what attached it if it is not needed", d.Name, where, d.Name)
		}
		return ""
	}
	t.Egress = programs(ebpf.AttachTCXEgress, "egress")
	t.Ingress = programs(ebpf.AttachTCXIngress, "ingress")
	return t, err
}

// tcHook is how the tc program is attached: by link, or else as a filter.
type tcHook struct {
	link   io.Closer
	filter bool
}

// runLast attaches the tc program behind every other, unless it is there already, so
// that it takes no packet from them. Filters run after all tcx programs. The caller holds mu.
func (a *Agent) runLast() error {
	h := &a.hook
	filters, err := bpf.ReadFilters(a.ifindex, netlink.HANDLE_MIN_INGRESS)
	if err != nil {
		return err
	}
	if filters.ForeignLast {
		return errors.Join(errors.New("another ingress filter has the last priority, 65535: give it a lower one"), a.detachTC())
	}
	_, noTCX := link.QueryPrograms(link.QueryOptions{Target: a.ifindex, Attach: ebpf.AttachTCXIngress})
	asFilter := filters.Foreign || noTCX != nil
	if asFilter && h.filter && filters.Own != 0 || !asFilter && h.link != nil && a.tcx.Ingress == "" {
		return nil
	}
	if err := a.detachTC(); err != nil {
		return err
	}
	if !asFilter {
		h.link, err = a.program.AttachTCX(a.ifindex)
		return err
	}
	if before := a.cfg.BeforeFilter; before != nil {
		a.cfg.BeforeFilter = nil
		before(a.ifindex)
	}
	err = a.program.AddFilter(a.ifindex)
	h.filter = err == nil
	return err
}

// detachTC also removes a filter that a killed agent has left. The caller holds mu.
func (a *Agent) detachTC() error {
	if a.hook.link != nil {
		a.hook.link.Close()
	}
	a.hook.link, a.hook.filter = nil, false
	return bpf.RemoveFilter(a.ifindex)
}
