//go:build linux

package main

// The rows of bulk on auto, against TCP's best: in each setting of the agent, encrypted, and on two rails.

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

const (
	giant = 64 << 20
	// giantDuration has room for a warm-up that touches all the memory, and for dozens of operations.
	giantDuration = 600 * time.Millisecond
)

var bulkOps = []bench.Op{bench.Send, bench.Write, bench.Read}

// bulkSizes gives each size the suffix of its rows and groups.
var bulkSizes = []struct {
	size   int
	suffix string
}{{large, ""}, {giant, "-64MiB"}}

func bulkRows() []row {
	rows := []row{
		iperf3("bulk/iperf3"),
		besideTC(iperf3("bulk/iperf3-beside-tc")),
		besideXDP(iperf3("bulk/iperf3-beside-xdp")),
		xfab("bulk/udp-write", "udp", stream(bench.Write, large), registered),
		xfab("rails/one", "auto", stream(bench.Write, large), registered, noAgent, on(equalRails)),
		xfab("rails/equal", "auto", stream(bench.Write, large), registered, noAgent, on(equalRails), withRail),
		xfab("rails/unequal", "auto", stream(bench.Write, large), registered, noAgent, on(unequalRails), withRail),
	}
	for _, s := range bulkSizes {
		add := func(r row) {
			r.name, r.notInSmoke = "bulk/"+r.name+s.suffix, s.size > large
			if s.size > large {
				r.duration = giantDuration
			}
			rows = append(rows, r)
		}
		send := stream(bench.Send, s.size)
		add(ucx("ucx-tcp", "tag_bw", send))
		add(besideXDP(ucx("ucx-tcp-beside-xdp", "tag_bw", send)))
		add(onTCP("go-tls", send, withSecret))
		for _, op := range bulkOps {
			spec := stream(op, s.size)
			add(xfab("no-agent-"+string(op), "auto", spec, registered, noAgent))
			add(xfab("ring-tc-"+string(op), "auto", spec, registered, asMember, byTC))
			add(xfab("auto-"+string(op), "auto", spec, registered))
			add(xfab("secret-"+string(op), "auto", spec, registered, noAgent, withSecret))
		}
		add(fiBandwidth("libfabric-tcp", s.size))
		add(besideXDP(fiBandwidth("libfabric-tcp-beside-xdp", s.size)))
	}
	return rows
}

func bulkTargets() []target {
	targets := []target{
		{"bulk/udp", "1 MiB writes on udp ÷ iperf3", bandwidth.of("bulk/udp-write"), bandwidth.of("bulk/iperf3"), reported},
		{"tc/iperf3", "iperf3 beside the tc program ÷ alone", bandwidth.of("bulk/iperf3-beside-tc"), bandwidth.of("bulk/iperf3"), atLeast(0.95)},
		{"rails/equal", "writes on two rails of 4 Gbit/s ÷ on one", bandwidth.of("rails/equal"), bandwidth.of("rails/one"), atLeast(1.8)},
		{"rails/unequal", "writes on rails of 4 and 1 Gbit/s ÷ their sum", bandwidth.of("rails/unequal"), bandwidth.of("rails/one").times(1 + float64(slowRailRate)/railRate), atLeast(0.9)},
	}
	for _, s := range bulkSizes {
		named := func(name string) string { return "bulk/" + name + s.suffix }
		// iperf3 has no longer write than 1 MiB, so its bytes stay in the cache where the others' do not.
		peers := bandwidth.of("bulk/iperf3", named("ucx-tcp"), named("libfabric-tcp"))
		peersBesideXDP := bandwidth.of("bulk/iperf3-beside-xdp", named("ucx-tcp-beside-xdp"), named("libfabric-tcp-beside-xdp"))
		for _, op := range bulkOps {
			add := func(group, name, rows, what string, per term, b bound) {
				what = fmt.Sprintf("%s %ss, the slowest operation, %s", bench.FormatSize(s.size), op, what)
				targets = append(targets, target{group + s.suffix + "/" + name, what, bandwidth.of(named(rows + string(op))), per, b})
			}
			add("bulk", "no-agent", "no-agent-", "÷ the best of iperf3, UCX and libfabric", peers, atLeast(0.95))
			add("bulk", "tc", "ring-tc-", "in tc mode ÷ that best", peers, atLeast(0.95))
			add("bulk-beside-xdp", "all", "auto-", "÷ that best, all beside the XDP program", peersBesideXDP, atLeast(0.95))
			add("secret", "all", "secret-", "with a Secret ÷ Go's TLS", bandwidth.of(named("go-tls")), atLeast(1))
			if s.size > large {
				add("bulk", "same-size", "no-agent-", "÷ the better of UCX and libfabric", bandwidth.of(named("ucx-tcp"), named("libfabric-tcp")), reported)
			}
		}
	}
	return targets
}

const (
	secondRail = "lab1"
	// The rates are in bits a second, and low enough that the cores keep up with both rails.
	railRate     = 4e9
	slowRailRate = 1e9
)

func on(t topology) variation {
	return func(r *row, _ *task) { r.topology, r.duration = t, 600*time.Millisecond }
}

func withRail(_ *row, o *task) { o.Options = map[string]string{"rails": secondRail} }

// newRails makes a pair whose link has railRate, with a second link of the given rate.
func newRails(rate uint64) (*lab.Network, error) {
	network, err := lab.NewPair(lab.LinkOptions{})
	if err != nil {
		return nil, err
	}
	err = lab.Veth(network.Hosts[0].Namespace, secondRail, network.Hosts[1].Namespace, secondRail, lab.LinkOptions{})
	for i, host := range network.Hosts {
		addr := netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 18, 1, byte(i + 1)}), 24)
		err = errors.Join(err, host.AddAddr(secondRail, addr), shape(host, lab.Interface, railRate), shape(host, secondRail, rate))
	}
	if err != nil {
		network.Close()
		return nil, err
	}
	return network, nil
}

// shape limits what leaves by an interface to so many bits a second.
func shape(host *lab.Host, iface string, bits uint64) error {
	link, err := host.Netlink.LinkByName(iface)
	if err != nil {
		return err
	}
	// The burst outlasts a late timer, and the queue holds all that a few sockets can.
	const burst, queue = 512 << 10, 16 << 20
	return host.Netlink.QdiscAdd(&netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.HANDLE_ROOT},
		Rate:       bits / 8, Limit: queue, Buffer: netlink.Xmittime(bits/8, burst),
	})
}
