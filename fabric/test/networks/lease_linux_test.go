package networks

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// A ban makes the kernel of one host stop the flow between a dialer and a listener.
type ban struct {
	onListener bool
	// add and remove are command lines.
	add, remove []string
}

func nftBan(onListener bool, hook string) ban {
	return ban{onListener, []string{"nft", chain("filter hook "+hook, "meta l4proto udp drop;")}, []string{"nft", "flush ruleset"}}
}

func xfrmBan(onListener bool, direction string) ban {
	add := "ip xfrm policy add src 198.18.0.0/16 dst 198.18.0.0/16 proto udp action block dir " + direction
	return ban{onListener, strings.Fields(add), strings.Fields("ip xfrm policy flush")}
}

// eachBan runs test for every ban and link, with a server on b. Most of the
// time goes in waiting, so all run at once.
func eachBan(t *testing.T, test func(t *testing.T, backend string, path want, a, b *lab.Host, impose, lift func())) {
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	for name, ban := range map[string]ban{
		"dialer's input": nftBan(false, "input"), "dialer's output": nftBan(false, "output"),
		"listener's input": nftBan(true, "input"), "listener's output": nftBan(true, "output"),
		"listener's ingress":  nftBan(true, "ingress device lab0"),
		"dialer's IPsec, out": xfrmBan(false, "out"), "listener's IPsec, in": xfrmBan(true, "in"),
	} {
		all.Go(func() {
			for _, link := range []string{"auto", "xdp", "ring"} {
				t.Run(name+"/"+link, func(t *testing.T) {
					backend, mode, path := link, agent.Auto, fast
					if link == "ring" {
						backend, mode, path = "auto", agent.TC, ring
					}
					a, b, _ := pairAs(t, agent.Config{Mode: mode})
					server(t, b.Namespace, backend)
					host := a
					if ban.onListener {
						host = b
					}
					run := func(line []string) func() { return func() { labtest.Run(t, host.Namespace, line[0], line[1:]...) } }
					test(t, backend, path, a, b, run(ban.add), run(ban.remove))
				})
			}
		})
	}
}

func TestWhatStopsKernelUDPStopsConnect(t *testing.T) {
	eachBan(t, func(t *testing.T, backend string, path want, a, b *lab.Host, impose, lift func()) {
		impose()
		e := open(t, a.Namespace, fabric.Config{Backend: backend, Device: lab.Interface, PeerTimeout: time.Second})
		if _, err := e.Connect(bounded(t), at(b.IPv4), nil); !errors.Is(err, fabric.ErrUnreachable) {
			t.Errorf("Connect: %v", err)
		} else if local := strings.Contains(t.Name(), "dialer's_output"); local && !strings.Contains(err.Error(), "this host's firewall") {
			t.Errorf("the error does not name the cause: %v", err)
		}
		labtest.Must(t, e.Close())
		lift()
		dial(t, a.Namespace, backend, b.IPv4).expect(path)
	})
}

func TestABanUnderTrafficStopsTheFlow(t *testing.T) {
	eachBan(t, func(t *testing.T, backend string, path want, a, b *lab.Host, impose, lift func()) {
		const within, watched = 2 * time.Second, 300 * time.Millisecond
		// One session has messages, and the other only reads that the XDP program answers.
		talker := dial(t, a.Namespace, backend, b.IPv4)
		reader := connect(t, talker.endpoint, at(b.IPv4))
		expect := func() {
			if talker.expect(path); path == fast {
				reader.expectDirect()
			}
		}
		expect()

		var mu sync.Mutex
		var latest time.Time // when the latest operation that has succeeded began
		var traffic sync.WaitGroup
		ctx, done := bounded(t), make(chan struct{})
		for _, op := range []func() error{
			func() error { return talker.echo(ctx, 64) },
			func() error { return reader.Read(ctx, reader.key, 0, reader.back[:8]) },
		} {
			traffic.Go(func() {
				for {
					began := time.Now()
					if err := op(); err != nil {
						t.Errorf("a ban shorter than PeerTimeout cost an operation: %v", err)
						return
					}
					mu.Lock()
					if began.After(latest) {
						latest = began
					}
					mu.Unlock()
					select {
					case <-done:
						return
					case <-time.After(5 * time.Millisecond):
					}
				}
			})
		}
		impose()
		imposed := time.Now()
		time.Sleep(within + watched)
		mu.Lock()
		if after := latest.Sub(imposed); after > within {
			t.Errorf("an operation that began %v after the ban succeeded", after)
		}
		mu.Unlock()
		close(done)
		lift()
		traffic.Wait()
		expect()
	})
}

// sentBy counts the frames that an interface has sent.
func sentBy(t testing.TB, h *lab.Host, device string) uint64 {
	t.Helper()
	l, err := h.Netlink.LinkByName(device)
	labtest.Must(t, err)
	return l.Attrs().Statistics.TxPackets
}

// leavesBy checks that h's packets leave by one of its two links, whatever Path says.
func leavesBy(t *testing.T, h *lab.Host, device string, op func(context.Context) error) {
	t.Helper()
	const count = 200
	other, ctx := map[string]string{lab.Interface: second, second: lab.Interface}[device], bounded(t)
	used, unused := sentBy(t, h, device), sentBy(t, h, other)
	for range count {
		labtest.Must(t, op(ctx))
	}
	if used, unused = sentBy(t, h, device)-used, sentBy(t, h, other)-unused; used < count || unused > count/4 {
		t.Errorf("%d packets left by %s, and %d by %s", used, device, unused, other)
	}
}

func (c *client) shortEcho(ctx context.Context) error { return c.echo(ctx, 64) }

func (c *client) shortRead(ctx context.Context) error { return c.Read(ctx, c.key, 0, c.back[:8]) }

// divert marks h's UDP, and sends what is marked by the second link to the address given.
func divert(t testing.TB, h *lab.Host, via netip.Addr) {
	family := map[bool]string{true: "-4", false: "-6"}[via.Is4()]
	ip(t, h.Namespace, "%s route add default via %v table 7", family, via)
	ip(t, h.Namespace, "%s rule add fwmark 7 table 7", family)
	nft(t, h.Namespace, chain("route hook output", "meta l4proto udp meta mark set 7;"))
}

func TestAMarkChoosesTheLink(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := twoWays(t)
		server(t, b.Namespace, "auto")
		c := dial(t, a.Namespace, "auto", addr(b))
		c.expect(fast.on(lab.Interface))
		c.during(func() { divert(t, a, secondOf(addr(b))) })
		c.expect(fast.on(second))
		leavesBy(t, a, second, c.shortEcho)
	})
}

// The kernel copies a keepalive before this hook.
func TestAnEgressChainChoosesTheLink(t *testing.T) {
	t.Parallel()
	a, b := twoWays(t)
	far, err := b.Netlink.LinkByName(second)
	labtest.Must(t, err)
	server(t, b.Namespace, "udp")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expect(want{send: "xdp"})
	nft(t, a.Namespace, fmt.Sprintf(`table netdev t { chain c { type filter hook egress device lab0 priority 0; udp dport 7640 ether daddr set %v fwd to %q; }; }`,
		far.Attrs().HardwareAddr, second))
	c.expect(want{send: "udp", why: "nftables"})
	leavesBy(t, a, second, c.shortEcho)
	nft(t, a.Namespace, `table netdev t { chain c { type filter hook egress device lo priority 0; }; }`)
	c.expect(want{send: "xdp"})
}

// The program could only answer by the link on which the request came.
func TestRepliesTakeTheKernelsLink(t *testing.T) {
	t.Parallel()
	a, b := twoWays(t)
	divert(t, b, secondOf(b.IPv4).Prev())
	server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expect(fast.on(lab.Interface))
	leavesBy(t, b, second, c.shortRead)
	if direct := c.Stats().Direct; direct > 0 {
		t.Errorf("the program answered %d reads", direct)
	}
}

func TestWhyNamesTheInterfaceOfTheReplies(t *testing.T) {
	t.Parallel()
	a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
	addSecondLink(t, a, b)
	ip(t, b.Namespace, "route add %v via %v", a.IPv4, secondOf(b.IPv4).Prev())
	server(t, b.Namespace, "auto")
	dial(t, a.Namespace, "auto", b.IPv4).expect(want{send: "xdp", receive: "udp", device: lab.Interface, why: second})
}

func TestAFreshSessionBlamesNobody(t *testing.T) {
	t.Parallel()
	a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
	server(t, b.Namespace, "auto")
	first := dial(t, a.Namespace, "auto", b.IPv4)
	first.expect(fast)
	for range 20 {
		p, err := first.endpoint.Connect(bounded(t), at(b.IPv4), nil)
		labtest.Must(t, err)
		if why := p.Path().Why; strings.Contains(why, "queue") || strings.Contains(why, "blocked") || strings.Contains(why, "firewall") {
			t.Fatalf("the reason is %q", why)
		}
	}
}

func TestMultipathRoute(t *testing.T) {
	t.Parallel()
	a, b := twoWays(t)
	far := netip.MustParseAddr("198.19.7.7")
	ip(t, b.Namespace, "addr add %v/32 dev lo", far)
	ip(t, a.Namespace, "addr add 198.19.7.1/32 dev lo")
	ip(t, b.Namespace, "route add 198.19.7.1 via %v", a.IPv4)
	ip(t, a.Namespace, "route add %v nexthop via %v nexthop via %v", far, b.IPv4, secondOf(b.IPv4))
	labtest.Must(t, a.Sysctl("net.ipv4.fib_multipath_hash_policy", "1"))
	server(t, b.Namespace, "auto")
	// The hash of the ports picks the link.
	for used, tries := map[string]bool{}, 0; len(used) < 2; tries++ {
		if tries == 40 {
			t.Fatalf("every flow took %v", used)
		}
		e := open(t, a.Namespace, fabric.Config{Listen: "198.19.7.1:0"})
		c := connect(t, e, at(far))
		c.expect(fast)
		used[c.Path().Device] = true
		leavesBy(t, a, c.Path().Device, c.shortEcho)
		labtest.Must(t, e.Close())
	}
}

func TestATranslatedPortsOwnerGetsNothing(t *testing.T) {
	families(t, func(t *testing.T, addr func(*lab.Host) netip.Addr) {
		a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
		owner := server(t, b.Namespace, "auto")
		go serve(open(t, b.Namespace, fabric.Config{Backend: "udp", Listen: ":7641"}))
		nft(t, b.Namespace, chain("nat hook prerouting", "udp dport 7640 redirect to :7641;"))
		dial(t, a.Namespace, "auto", addr(b)).expect(want{send: "xdp"})
		if s := owner.Stats(); s.ReceivedXDP+s.ReceivedKernel+s.SentKernel > 0 || len(s.Drops) > 0 {
			t.Errorf("the owner of the port counts %+v, and dropped %v", s.Traffic, s.Drops)
		}
	})
}

func TestAShapedInterfaceSendsByTheKernel(t *testing.T) {
	t.Parallel()
	a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
	listener := server(t, b.Namespace, "auto")
	c := dial(t, a.Namespace, "auto", b.IPv4)
	c.expectDirect()
	labtest.Run(t, b.Namespace, "tc", strings.Fields("qdisc add dev lab0 root tbf rate 10gbit burst 1mb latency 50ms")...)
	shaped := want{send: "udp", receive: "xdp", why: "tbf"}
	for deadline := time.Now().Add(hangTimeout); !shaped.met(listener.Peers()[0].Path()); time.Sleep(time.Millisecond) {
		if labtest.Must(t, c.round()); time.Now().After(deadline) {
			t.Fatalf("the listener's path is %q", listener.Peers()[0].Path())
		}
	}
	before := c.Stats().Direct
	for range 20 {
		labtest.Must(t, c.shortRead(bounded(t)))
	}
	if direct := c.Stats().Direct - before; direct > 0 {
		t.Errorf("the program answered %d reads past the qdisc", direct)
	}
}

func TestARejectionShorterThanPeerTimeoutLosesNothing(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"auto", "udp"} {
		for _, hook := range []string{"forward", "input"} {
			t.Run(fmt.Sprint(backend, "/", hook), func(t *testing.T) {
				t.Parallel()
				nw := labtest.Routed(t, 2, lab.LinkOptions{})
				a, b := upAll(t, nw)
				server(t, b.Namespace, backend)
				c, rejecter := dial(t, a.Namespace, backend, b.IPv4), nw.Middle
				if hook == "input" {
					rejecter = b.Namespace
				}
				c.during(func() {
					nft(t, rejecter, chain("filter hook "+hook, "meta l4proto udp reject;"))
					time.Sleep(1500 * time.Millisecond)
					nft(t, rejecter, "")
				})
				labtest.Must(t, c.round())
			})
		}
	}
}

func TestAListenerFollowsItsDeviceByName(t *testing.T) {
	t.Parallel()
	for name, listen := range map[string]string{"every address": ":7640", "one address": "198.19.0.2:7640"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{}))
			addSecondLink(t, a, b)
			go serve(open(t, b.Namespace, fabric.Config{Listen: listen, Device: second}))
			c := dial(t, a.Namespace, "auto", secondOf(b.IPv4))
			ip(t, b.Namespace, "link del %s", second)
			addSecondLink(t, a, b)
			labtest.Must(t, c.round())
			up(t, a.Namespace, second)
			up(t, b.Namespace, second)
			c.expect(fast.on(second))
			if _, err := c.endpoint.Connect(bounded(t), at(b.IPv4), nil); !errors.Is(err, fabric.ErrRefused) {
				t.Errorf("by another interface: %v", err)
			}
		})
	}
}

func TestALinkThatIsDownIsNamed(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	e := open(t, a.Namespace, fabric.Config{})
	labtest.Must(t, a.SetUp(lab.Interface, false))
	for _, to := range []netip.Addr{a.IPv4.Next(), b.IPv4, b.IPv6} {
		for deadline := time.Now().Add(hangTimeout / 10); ; time.Sleep(10 * time.Millisecond) { // until the endpoint has heard of it
			_, err := e.Connect(bounded(t), at(to), nil)
			if text := fmt.Sprint(err); errors.Is(err, fabric.ErrUnreachable) && strings.Contains(text, `"lab0"`) && strings.Contains(text, "is down") {
				break
			} else if time.Now().After(deadline) {
				t.Fatal(err)
			}
		}
	}
}
