package networks

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const top = "top0"

// topAddr is the address of the i-th host's device named top.
func topAddr(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 19, 9, byte(i + 1)}) }

func raiseTop(t *testing.T, i int, h *lab.Host) {
	t.Helper()
	labtest.Must(t, errors.Join(h.SetUp(lab.Interface, true), h.SetUp(top, true)))
	labtest.Must(t, h.AddAddr(top, netip.PrefixFrom(topAddr(i), 24)))
}

// addTop adds l, or skips the test if the kernel lacks its kind.
func addTop(t *testing.T, h *lab.Host, l netlink.Link) {
	t.Helper()
	err := h.Netlink.LinkAdd(l)
	if errors.Is(err, unix.EOPNOTSUPP) {
		t.Skipf("this kernel has no %s devices", l.Type())
	}
	labtest.Must(t, err)
}

func bottom(t *testing.T, h *lab.Host) netlink.Link {
	t.Helper()
	l, err := h.Netlink.LinkByName(lab.Interface)
	labtest.Must(t, err)
	return l
}

// Agents run on the devices below, and must do no harm there.
func TestStackedDevices(t *testing.T) {
	t.Parallel()
	enslave := func(t *testing.T, h *lab.Host, master netlink.Link) {
		addTop(t, h, master)
		labtest.Must(t, errors.Join(h.SetUp(lab.Interface, false), h.Netlink.LinkSetMaster(bottom(t, h), master)))
	}
	for kind, stack := range map[string]func(*testing.T, *lab.Host, netlink.LinkAttrs){
		"bridge": func(t *testing.T, h *lab.Host, attrs netlink.LinkAttrs) {
			enslave(t, h, &netlink.Bridge{LinkAttrs: attrs})
		},
		"bond": func(t *testing.T, h *lab.Host, attrs netlink.LinkAttrs) {
			bond := netlink.NewLinkBond(attrs)
			bond.Mode = netlink.BOND_MODE_ACTIVE_BACKUP
			enslave(t, h, bond)
		},
		"macvlan": func(t *testing.T, h *lab.Host, attrs netlink.LinkAttrs) {
			attrs.ParentIndex = bottom(t, h).Attrs().Index
			addTop(t, h, &netlink.Macvlan{LinkAttrs: attrs})
		},
		"vlan": func(t *testing.T, h *lab.Host, attrs netlink.LinkAttrs) {
			attrs.ParentIndex = bottom(t, h).Attrs().Index
			addTop(t, h, &netlink.Vlan{LinkAttrs: attrs, VlanId: 7})
		},
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			nw := labtest.Pair(t, lab.LinkOptions{})
			a, b := upAll(t, nw)
			for i, h := range nw.Hosts {
				attrs := netlink.NewLinkAttrs()
				attrs.Name = top
				stack(t, h, attrs)
				raiseTop(t, i, h)
			}
			server(t, b.Namespace, "auto")
			c := dial(t, a.Namespace, "auto", topAddr(1))
			c.expect(kernel.on(top).because("xfab up " + top))
			if kind != "macvlan" {
				refusesXDP(t, a, "is a "+kind)
			}
			c.during(func() { up(t, a.Namespace, top) })
			c.expect(ring.on(top).because("is a " + kind))
			refusesXDP(t, a, "is a "+kind)
		})
	}
}

// refusesXDP checks that the back end "xdp" fails, with the reason, on the way to the second top address.
func refusesXDP(t *testing.T, h *lab.Host, why string) *fabric.Endpoint {
	t.Helper()
	e := open(t, h.Namespace, fabric.Config{Backend: "xdp"})
	_, err := e.Connect(bounded(t), at(topAddr(1)), nil)
	if !errors.Is(err, fabric.ErrUnsupported) || !strings.Contains(err.Error(), why) {
		t.Errorf("got %v; want ErrUnsupported with %q", err, why)
	}
	return e
}

// These have an Ethernet header and pass frames on themselves, so AF_XDP works on them.
func TestVirtualEthernet(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"macvlan", "vxlan"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			nw := labtest.Pair(t, lab.LinkOptions{})
			for i, h := range nw.Hosts {
				attrs, below := netlink.NewLinkAttrs(), bottom(t, h).Attrs().Index
				if attrs.Name = top; kind == "vxlan" {
					addTop(t, h, &netlink.Vxlan{LinkAttrs: attrs, VxlanId: 7, VtepDevIndex: below, Group: nw.Hosts[1-i].IPv4.AsSlice(), Port: 4789})
				} else {
					attrs.ParentIndex = below
					addTop(t, h, &netlink.Macvlan{LinkAttrs: attrs})
				}
				raiseTop(t, i, h)
				upAs(t, h.Namespace, agent.Config{Interface: top, Mode: agent.Generic})
			}
			server(t, nw.Hosts[1].Namespace, "auto")
			dial(t, nw.Hosts[0].Namespace, "auto", topAddr(1)).expect(fast.on(top))
		})
	}
}

func TestNoEthernetHeader(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{})
	var tunnels [2]*os.File
	for i, h := range nw.Hosts {
		tun := &netlink.Tuntap{
			LinkAttrs: netlink.LinkAttrs{Name: top}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true,
		}
		err := h.Do(func() error { return netlink.LinkAdd(tun) })
		if errors.Is(err, os.ErrNotExist) {
			t.Skip("this machine has no /dev/net/tun")
		}
		labtest.Must(t, err)
		tunnels[i] = tun.Fds[0]
		t.Cleanup(func() { tunnels[i].Close() })
		raiseTop(t, i, h)
	}
	for i := range tunnels {
		// Each read is one packet, and so must each write be. It ends when they close.
		go func() { _, _ = io.Copy(struct{ io.Writer }{tunnels[1-i]}, struct{ io.Reader }{tunnels[i]}) }()
	}
	server(t, nw.Hosts[1].Namespace, "auto")
	dial(t, nw.Hosts[0].Namespace, "auto", topAddr(1)).expect(kernel.on(top).because("no Ethernet header"))
	refusesXDP(t, nw.Hosts[0], "no Ethernet header")
}

// Every Ethernet device takes XDP in generic mode, unless another program is there.
func TestXDPIsTaken(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{})
	a := nw.Hosts[0]
	const pass = 2
	other, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "squatter", Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()},
	})
	labtest.Must(t, err)
	defer other.Close()
	l := bottom(t, a)
	labtest.Must(t, a.Do(func() error { return netlink.LinkSetXdpFdWithFlags(l, other.FD(), unix.XDP_FLAGS_SKB_MODE) }))
	for i, h := range nw.Hosts {
		labtest.Must(t, h.AddAddr(lab.Interface, netip.PrefixFrom(topAddr(i), 24)))
	}
	server(t, nw.Hosts[1].Namespace, "auto")
	dial(t, a.Namespace, "auto", topAddr(1)).expect(kernel)
	_, err = open(t, a.Namespace, fabric.Config{Backend: "xdp"}).Connect(bounded(t), at(topAddr(7)), nil)
	if !errors.Is(err, fabric.ErrUnsupported) {
		t.Errorf("dialling an absent host hid the refusal: %v", err)
	}
	e := refusesXDP(t, a, "squatter")

	// Nothing announces that the program has gone.
	labtest.Must(t, a.Do(func() error { return netlink.LinkSetXdpFdWithFlags(l, -1, unix.XDP_FLAGS_SKB_MODE) }))
	for ctx := bounded(t); ; time.Sleep(100 * time.Millisecond) {
		if _, err := e.Connect(ctx, at(topAddr(1)), nil); !errors.Is(err, fabric.ErrUnsupported) {
			labtest.Must(t, err)
			break
		}
	}
	connect(t, e, at(topAddr(1))).expect(fast)
}
