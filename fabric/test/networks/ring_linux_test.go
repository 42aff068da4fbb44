package networks

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const memberID, members = 61016, "61016"

var asMember = lab.StartOptions{User: &syscall.Credential{Uid: memberID, Gid: memberID}}

// pairAs makes two hosts whose agents are as cfg says, and returns the second's agent.
func pairAs(t testing.TB, cfg agent.Config) (a, b *lab.Host, ofB *agent.Agent) {
	t.Helper()
	nw := labtest.Pair(t, lab.LinkOptions{})
	cfg.Interface = lab.Interface
	upAs(t, nw.Hosts[0].Namespace, cfg)
	return nw.Hosts[0], nw.Hosts[1], upAs(t, nw.Hosts[1].Namespace, cfg)
}

func eventually(t testing.TB, check func() (fault string)) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); ; time.Sleep(2 * time.Millisecond) {
		if fault := check(); fault == "" {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(fault)
		}
	}
}

// A remote is a child in the role "serve", with a connection to it.
type remote struct {
	*client
	child *labtest.Child
}

func spawnServer(t testing.TB, n *lab.Namespace, opt lab.StartOptions, from *fabric.Endpoint) remote {
	t.Helper()
	child := labtest.Spawn(t, n, opt, "serve")
	return remote{connect(t, from, child.ReadLine()), child}
}

// expectThere waits until the child's own path starts with links, and has why in it.
func (r remote) expectThere(links, why string) {
	r.t.Helper()
	eventually(r.t, func() string {
		labtest.Must(r.t, r.echo(bounded(r.t), 64))
		r.child.WriteLine("")
		if path := r.child.ReadLine(); !strings.HasPrefix(path, links) || !strings.Contains(path, why) {
			return fmt.Sprintf("the path there is %q; want %q because of %q", path, links, why)
		}
		return ""
	})
}

func TestEightUnprivilegedProcessesReceiveByRings(t *testing.T) {
	t.Parallel()
	for mode, why := range map[string]string{agent.Generic: "--xdp-group", agent.Native: "--xdp-group", agent.TC: "tc mode"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a, b, served := pairAs(t, agent.Config{Mode: mode, Group: members})
			e := open(t, a.Namespace, fabric.Config{})
			var all []remote
			for range 8 {
				all = append(all, spawnServer(t, b.Namespace, asMember, e))
			}
			const echoes = 200
			for _, r := range all {
				r.expectThere("udp out, ring in on lab0", why)
				labtest.Must(t, r.round())
				// Only keepalives are left to the kernel, unless load lets a lease lapse.
				eventually(t, func() string {
					before, err := b.UDPCounters()
					labtest.Must(t, err)
					for range echoes {
						labtest.Must(t, r.echo(bounded(t), 64))
					}
					after, err := b.UDPCounters()
					labtest.Must(t, err)
					if after.In-before.In > echoes/10 || after.InErrors > 0 {
						return fmt.Sprintf("the kernel's UDP went from %+v to %+v", before, after)
					}
					return ""
				})
			}
			if s := served.Status(); len(s.Rings) != 8 || len(s.Owners) > 0 || s.Packets.Ring < 8*echoes {
				t.Errorf("the agent says %+v", s)
			}

			port := netip.MustParseAddrPort(all[0].Addr()).Port()
			all[0].child.Kill()
			labtest.Must(t, open(t, b.Namespace, fabric.Config{Backend: "udp", Listen: fmt.Sprint(":", port)}).Close())
			eventually(t, func() string {
				if rings := served.Status().Rings; len(rings) != 7 {
					return fmt.Sprintf("after a death the rings are %+v", rings)
				}
				return ""
			})
			for _, r := range all[1:] {
				labtest.Must(t, r.Close())
			}
		})
	}
}

func TestRingsOfOnePortAtTwoAddresses(t *testing.T) {
	t.Parallel()
	a, b, _ := pairAs(t, agent.Config{Mode: agent.TC})
	var listeners []*fabric.Endpoint
	for _, addr := range []netip.Addr{b.IPv4, b.IPv6} {
		listeners = append(listeners, open(t, b.Namespace, fabric.Config{Listen: at(addr)}))
		go serve(listeners[len(listeners)-1])
	}
	for i, addr := range []netip.Addr{b.IPv4, b.IPv6} {
		c := dial(t, a.Namespace, "auto", addr)
		for c.expect(ring); listeners[i].Stats().ReceivedRing == 0; {
			labtest.Must(t, c.echo(bounded(t), 64))
		}
		if other := listeners[1-i].Stats(); i == 0 && (other.ReceivedRing > 0 || len(other.Drops) > 0) {
			t.Errorf("the other endpoint counts %+v, and dropped %v", other.Traffic, other.Drops)
		}
	}
}

func TestMovingBetweenTheThreeLinks(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	var running *agent.Agent
	for _, mode := range []string{agent.TC, agent.Generic, agent.TC, "", agent.Generic} {
		c.during(func() {
			if running != nil {
				running.Close()
			}
			if mode != "" {
				running = upAs(t, a.Namespace, agent.Config{Interface: lab.Interface, Mode: mode})
			}
		})
		c.expect(map[string]want{agent.TC: ring, agent.Generic: fast, "": kernel}[mode])
	}
}

func TestAQueueThatIsAddedIsTakenUp(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{Queues: 2})
	a, b := nw.Hosts[0], nw.Hosts[1]
	labtest.Run(t, a.Namespace, "ethtool", "-L", lab.Interface, "rx", "1")
	served := up(t, a.Namespace, lab.Interface)
	server(t, b.Namespace, "auto")
	cfg := fabric.Config{Options: map[string]string{"queues": "1"}}
	connect(t, open(t, a.Namespace, cfg), at(b.IPv4)).expect(fast)
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expect(ring.because("every queue"))
	c.during(func() { labtest.Run(t, a.Namespace, "ethtool", "-L", lab.Interface, "rx", "2") })
	c.expect(want{send: "xdp"})
	if owners := served.Status().Owners; len(owners) != 2 {
		t.Errorf("the queues' owners are %+v", owners)
	}
}

func TestTheHolderOfEveryQueueGetsARingWhenOneIsAdded(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{Queues: 2})
	a, b := nw.Hosts[0], nw.Hosts[1]
	labtest.Run(t, a.Namespace, "ethtool", "-L", lab.Interface, "rx", "1")
	served := up(t, a.Namespace, lab.Interface)
	server(t, b.Namespace, "auto")
	c := connect(t, open(t, a.Namespace, fabric.Config{Options: map[string]string{"queues": "1"}}), at(b.IPv4))
	c.expect(fast)
	labtest.Run(t, a.Namespace, "ethtool", "-L", lab.Interface, "rx", "2")
	eventually(t, func() string {
		labtest.Must(t, c.echo(bounded(t), 64))
		if s := served.Status(); len(s.Owners) != 1 || len(s.Rings) != 1 {
			return fmt.Sprintf("of %d queues, the owners are %+v and the rings %+v", s.Queues, s.Owners, s.Rings)
		}
		return ""
	})
}

func TestRingsCountAgainstTheQuota(t *testing.T) {
	t.Parallel()
	// The second process has room for its session table, and for no ring.
	a, b, _ := pairAs(t, agent.Config{Group: members, Quota: 2*bpf.SessionTableSize + bpf.MinRing})
	e := open(t, a.Namespace, fabric.Config{})
	first := spawnServer(t, b.Namespace, asMember, e)
	first.expectThere("udp out, ring in", "")
	second := spawnServer(t, b.Namespace, asMember, e)
	second.expectThere("udp on lab0", "another 256 would pass the quota")
	first.child.Kill()
	second.expectThere("udp out, ring in", "")
	labtest.Must(t, second.Close())
}

// The old ring still counts for some milliseconds after its lease has ended.
func TestARingIsRenewedAtAFullQuota(t *testing.T) {
	t.Parallel()
	a, b, served := pairAs(t, agent.Config{Mode: agent.TC, Group: members, Quota: bpf.SessionTableSize + bpf.MinRing})
	r := spawnServer(t, b.Namespace, asMember, open(t, a.Namespace, fabric.Config{}))
	r.expectThere("udp out, ring in", "")
	for i := range 12 { // a filter's coming and going ends every lease
		before := served.Status().Claims
		if i%2 == 0 {
			addFilter(t, b, -1)
		} else {
			labtest.Run(t, b.Namespace, "tc", "qdisc", "del", "dev", lab.Interface, "clsact")
		}
		eventually(t, func() string {
			labtest.Must(t, r.echo(bounded(t), 64))
			if s := served.Status(); s.Claims == before || len(s.Rings) != 1 {
				return fmt.Sprintf("after %d refusals the rings are %+v", s.Refusals, s.Rings)
			}
			return ""
		})
	}
	labtest.Must(t, r.Close())
}

// counter returns a tc or XDP program that gives every frame the same verdict, and its count of them.
func counter(t *testing.T, kind ebpf.ProgramType, verdict int32) (*ebpf.Program, func() uint64) {
	m, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	labtest.Must(t, err)
	p, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "neighbour", Type: kind, Instructions: asm.Instructions{
		asm.LoadMapValue(asm.R1, m.FD(), 0), asm.Mov.Imm(asm.R2, 1), asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, verdict), asm.Return(),
	}})
	labtest.Must(t, err)
	t.Cleanup(func() { _, _ = p.Close(), m.Close() })
	return p, func() (n uint64) {
		labtest.Must(t, m.Lookup(uint32(0), &n))
		return n
	}
}

func addFilter(t *testing.T, h *lab.Host, verdict int32) (seen func() uint64) {
	p, seen := counter(t, ebpf.SchedCLS, verdict)
	labtest.Run(t, h.Namespace, "tc", "qdisc", "replace", "dev", lab.Interface, "clsact")
	labtest.Must(t, h.Netlink.FilterAdd(&netlink.BpfFilter{Fd: p.FD(), Name: "neighbour", DirectAction: true, FilterAttrs: netlink.FilterAttrs{
		LinkIndex: bottom(t, h).Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL,
	}}))
	return seen
}

func TestBesideOtherPrograms(t *testing.T) {
	t.Parallel()
	const xdpPass, tcNext = 2, -1
	byLink := func(t *testing.T, h *lab.Host, attach func(index int) (link.Link, error)) {
		index := bottom(t, h).Attrs().Index
		labtest.Must(t, h.Do(func() error {
			l, err := attach(index)
			if err == nil {
				t.Cleanup(func() { l.Close() })
			}
			return err
		}))
	}
	others := map[string]func(*testing.T, *lab.Host) func() uint64{
		"XDP program": func(t *testing.T, h *lab.Host) func() uint64 {
			p, seen := counter(t, ebpf.XDP, xdpPass)
			byLink(t, h, func(index int) (link.Link, error) {
				return link.AttachXDP(link.XDPOptions{Program: p, Interface: index, Flags: link.XDPGenericMode})
			})
			return seen
		},
		"filter": func(t *testing.T, h *lab.Host) func() uint64 { return addFilter(t, h, tcNext) },
	}
	if agent.KernelAtLeast(6, 6) {
		others["tc program"] = func(t *testing.T, h *lab.Host) func() uint64 {
			p, seen := counter(t, ebpf.SchedCLS, tcNext)
			byLink(t, h, func(index int) (link.Link, error) {
				return link.AttachTCX(link.TCXOptions{Program: p, Interface: index, Attach: ebpf.AttachTCXIngress})
			})
			return seen
		}
	}
	for name, add := range others {
		for _, when := range []string{"before", "later"} {
			t.Run(name+"/"+when, func(t *testing.T) {
				t.Parallel()
				nw := labtest.Pair(t, lab.LinkOptions{})
				a, b := nw.Hosts[0], nw.Hosts[1]
				server(t, b.Namespace, "auto")
				c := dial(t, a.Namespace, "auto", b.IPv4)
				var seen func() uint64
				var served *agent.Agent
				if when == "before" {
					seen, served = add(t, a), up(t, a.Namespace, lab.Interface)
					c.expect(ring.because(name))
				} else {
					served = upAs(t, a.Namespace, agent.Config{Interface: lab.Interface, Mode: agent.TC})
					c.expect(ring)
					c.during(func() { seen = add(t, a) })
				}
				seesAll := func(path want) {
					eventually(t, func() string {
						const echoes = 100
						c.expect(path)
						before, ringBefore := seen(), c.Stats().ReceivedRing
						for range echoes {
							labtest.Must(t, c.echo(bounded(t), 64))
						}
						if n, byRing := seen()-before, c.Stats().ReceivedRing-ringBefore; n < echoes || path == ring && byRing < echoes {
							return fmt.Sprintf("of %d packets the other program saw %d, and %d came by the ring", echoes, n, byRing)
						}
						return ""
					})
				}
				seesAll(ring)
				served.Close()
				seesAll(kernel)
				if filters := labtest.Run(t, a.Namespace, "tc", "filter", "show", "dev", lab.Interface, "ingress"); strings.Contains(filters, "xfab") {
					t.Errorf("the filters are %s", filters)
				}
			})
		}
	}
}

func TestAFilterThatEndsTCIsNamed(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	addFilter(t, a, int32(netlink.TC_ACT_OK))
	up(t, a.Namespace, lab.Interface)
	server(t, b.Namespace, "auto")
	dial(t, a.Namespace, "auto", b.IPv4).expect(want{send: "udp", receive: "udp", why: "TC_ACT_OK"})
}

func TestJumboFramesByRing(t *testing.T) {
	t.Parallel()
	nw := labtest.Pair(t, lab.LinkOptions{MTU: 9000})
	a, b := nw.Hosts[0], nw.Hosts[1]
	upAs(t, a.Namespace, agent.Config{Interface: lab.Interface, Mode: agent.TC})
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv6)
	c.expect(ring.sized(9000))
	for _, size := range []int{1, 100, 200, 1300, 1500, 8000} {
		eventually(t, func() string {
			before := c.Stats().ReceivedRing
			if labtest.Must(t, c.echo(bounded(t), size)); c.Stats().ReceivedRing == before {
				return fmt.Sprintf("%d bytes did not come by the ring", size)
			}
			return ""
		})
	}
}

func TestAContainerInItsOwnUserNamespace(t *testing.T) {
	t.Parallel()
	a, b, _ := pairAs(t, agent.Config{Group: members})
	for _, inside := range []int{0, 65534} { // the second is also how the agent's user looks from there
		ids := []syscall.SysProcIDMap{{ContainerID: inside, HostID: memberID, Size: 1}}
		opt := lab.StartOptions{User: &syscall.Credential{Uid: uint32(inside), Gid: uint32(inside), NoSetGroups: true}, UserNamespace: ids}
		r := spawnServer(t, b.Namespace, opt, open(t, a.Namespace, fabric.Config{}))
		r.expectThere("udp out, ring in on lab0", "user "+members)
		labtest.Must(t, r.Close())
	}
}
