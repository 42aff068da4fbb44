package agent

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// trafficControl says what on an interface must see each packet that leaves, and
// each that arrives. Empty means nothing. A filter on arrivals may be a firewall
// or a policer, so it counts as much as one on departures.
type trafficControl struct {
	Egress, Ingress string `json:",omitempty"`
}

func (t trafficControl) or(other trafficControl) trafficControl {
	return trafficControl{cmp.Or(t.Egress, other.Egress), cmp.Or(t.Ingress, other.Ingress)}
}

// plainQdiscs only queue what the device cannot take yet. Any other may shape.
var plainQdiscs = []string{"noqueue", "noop", "mq", "pfifo_fast", "pfifo", "bfifo", "fq", "fq_codel", "fq_pie", "codel", "sfq"}

// readQdiscs looks at an interface's qdiscs and their filters.
func readQdiscs(iface netlink.Link) (t trafficControl, err error) {
	name, index := iface.Attrs().Name, iface.Attrs().Index
	qdiscs, err := consistently(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(iface) })
	filters := func(parent uint32, where string) string {
		req := nl.NewNetlinkRequest(unix.RTM_GETTFILTER, unix.NLM_F_DUMP)
		req.AddData(&nl.TcMsg{Ifindex: int32(index), Parent: parent})
		// The library's own list leaves out the filters that it cannot describe.
		found, dumpErr := req.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWTFILTER)
		if err = cmp.Or(err, dumpErr); len(found) == 0 {
			return ""
		}
		return fmt.Sprintf("%s has a tc filter, which AF_XDP would skip: see 'tc filter show dev %s %s', and remove it if it is not needed", name, name, where)
	}
	for _, q := range qdiscs {
		var found trafficControl
		fq, _ := q.(*netlink.Fq)
		switch attrs := q.Attrs(); {
		case q.Type() == "clsact":
			found = trafficControl{filters(netlink.HANDLE_MIN_EGRESS, "egress"), filters(netlink.HANDLE_MIN_INGRESS, "ingress")}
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
func readTCX(d Device) (t trafficControl, err error) {
	programs := func(hook ebpf.AttachType, where string) string {
		found, queryErr := link.QueryPrograms(link.QueryOptions{Target: d.Index, Attach: hook})
		switch {
		case errors.Is(queryErr, unix.EINVAL): // the kernel has no tcx
		case queryErr != nil:
			err = fmt.Errorf("list the tcx programs of %s: %w", d.Name, queryErr)
		case len(found.Programs) > 0:
			return fmt.Sprintf("%s has a tcx %s program, which AF_XDP would skip: see 'bpftool net show dev %s', and stop what attached it if it is not needed", d.Name, where, d.Name)
		}
		return ""
	}
	t = trafficControl{programs(ebpf.AttachTCXEgress, "egress"), programs(ebpf.AttachTCXIngress, "ingress")}
	return t, err
}
