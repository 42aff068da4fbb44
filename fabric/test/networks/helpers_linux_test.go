package networks

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

const (
	// hangTimeout bounds every wait. Only a failing test spends it.
	hangTimeout = 30 * time.Second
	// long is the size of a transfer that takes the bulk path.
	long = 256 << 10
)

func TestMain(m *testing.M) { labtest.Main(m, labtest.Roles{"serve": serveRole}) }

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	return ctx
}

// ip runs the ip command in n.
func ip(t testing.TB, n *lab.Namespace, format string, args ...any) {
	t.Helper()
	labtest.Run(t, n, "ip", strings.Fields(fmt.Sprintf(format, args...))...)
}

// up runs an agent on an interface of n.
func up(t testing.TB, n *lab.Namespace, iface string) *agent.Agent {
	t.Helper()
	return upAs(t, n, agent.Config{Interface: iface})
}

func upAs(t testing.TB, n *lab.Namespace, cfg agent.Config) (a *agent.Agent) {
	t.Helper()
	labtest.Must(t, n.Do(func() (err error) {
		a, err = agent.Start(cfg)
		return err
	}))
	t.Cleanup(func() { a.Close() })
	return a
}

// upAll runs an agent on every host of nw.
func upAll(t testing.TB, nw *lab.Network) (a, b *lab.Host) {
	t.Helper()
	for _, h := range nw.Hosts {
		up(t, h.Namespace, lab.Interface)
	}
	return nw.Hosts[0], nw.Hosts[1]
}

func open(t testing.TB, n *lab.Namespace, cfg fabric.Config) (e *fabric.Endpoint) {
	t.Helper()
	if cfg.PeerTimeout == 0 {
		cfg.PeerTimeout = hangTimeout / 2 // a loaded machine must not look like a lost peer
	}
	labtest.Must(t, n.Do(func() (err error) {
		e, err = fabric.Open(cfg)
		return err
	}))
	t.Cleanup(func() { _ = e.Close() }) // the network may be gone by then
	return e
}

// serve makes e echo messages, and answer tagKey with the key of a new region.
// It returns once e is closed.
func serve(e *fabric.Endpoint) {
	buf := make([]byte, long)
	for {
		m, err := e.Recv(context.Background(), fabric.Match{Ignore: fabric.AnyTag}, buf)
		if errors.Is(err, fabric.ErrClosed) {
			return
		}
		if err != nil {
			continue
		}
		answer := buf[:m.Len]
		if m.Tag == tagKey {
			region, err := e.Alloc(long, rma.Read|rma.Write)
			if err != nil {
				return
			}
			answer, _ = region.Key().MarshalBinary()
		}
		_ = m.From.Send(context.Background(), m.Tag, answer) // the dialer notices
	}
}

const (
	tagKey = iota
	tagEcho
)

// server opens an echoing endpoint on the default port of every address.
func server(t testing.TB, n *lab.Namespace, backend string) *fabric.Endpoint {
	t.Helper()
	e := open(t, n, fabric.Config{Backend: backend, Listen: fmt.Sprint(":", fabric.DefaultPort)})
	go serve(e)
	return e
}

// serverWithoutTCP is a server that keeps bulk in UDP's batches.
func serverWithoutTCP(t testing.TB, n *lab.Namespace) *fabric.Endpoint {
	t.Helper()
	e := open(t, n, fabric.Config{Listen: fmt.Sprint(":", fabric.DefaultPort), Options: map[string]string{"tcp_listen": "off"}})
	go serve(e)
	return e
}

// A client is a connection to a server, with a region there.
type client struct {
	*fabric.Peer
	t         testing.TB
	endpoint  *fabric.Endpoint
	key       rma.Key
	out, back []byte
	rounds    int
}

func dial(t testing.TB, n *lab.Namespace, backend string, to netip.Addr) *client {
	t.Helper()
	return connect(t, open(t, n, fabric.Config{Backend: backend}), netip.AddrPortFrom(to, fabric.DefaultPort).String())
}

func connect(t testing.TB, e *fabric.Endpoint, addr string) *client {
	t.Helper()
	ctx := bounded(t)
	p, err := e.Connect(ctx, addr, nil)
	labtest.Must(t, err)
	c := &client{Peer: p, t: t, endpoint: e, out: make([]byte, long), back: make([]byte, long)}
	labtest.Must(t, p.Send(ctx, tagKey, nil))
	m, err := e.Recv(ctx, fabric.Match{From: p, Tag: tagKey}, c.back)
	labtest.Must(t, err)
	labtest.Must(t, c.key.UnmarshalBinary(c.back[:m.Len]))
	for i := range c.out {
		c.out[i] = byte(i + i>>8*31)
	}
	return c
}

func (c *client) echo(ctx context.Context, size int) error {
	if err := c.Send(ctx, tagEcho, c.out[:size]); err != nil {
		return err
	}
	m, err := c.endpoint.Recv(ctx, fabric.Match{From: c.Peer, Tag: tagEcho}, c.back)
	if err == nil && !bytes.Equal(c.back[:m.Len], c.out[:size]) {
		err = fmt.Errorf("an echo of %d bytes differs", size)
	}
	return err
}

// round moves short and long data both ways, and checks every byte.
func (c *client) round() error {
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	defer cancel()
	c.rounds++
	for i := 0; i < long; i += 512 {
		c.out[i] = byte(c.rounds)
	}
	err := errors.Join(c.echo(ctx, 64), c.echo(ctx, 10_000), c.Write(ctx, c.key, 0, c.out), c.Read(ctx, c.key, 0, c.back))
	if err == nil && !bytes.Equal(c.back, c.out) {
		err = errors.New("what was read differs from what was written")
	}
	if err != nil {
		return fmt.Errorf("%w\npath %v, MTU %d, %+v, drops %v", err, c.Path(), c.Path().MTU, c.Stats().Traffic, c.endpoint.Stats().Drops)
	}
	return nil
}

// A want is what a path should be. Zero fields may be anything.
type want struct {
	send, receive, bulk string
	device              string
	// why is some words of the stated reason.
	why string
	// The MTU is from leastMTU to mtu; just mtu if leastMTU is zero.
	leastMTU, mtu int
}

var (
	fast   = want{send: "xdp", receive: "xdp"}
	both   = want{send: "xdp", receive: "xdp", bulk: "tcp"}
	ring   = want{send: "udp", receive: "ring"}
	kernel = want{send: "udp", receive: "udp", bulk: "tcp"}
)

func (w want) on(device string) want   { w.device = device; return w }
func (w want) because(why string) want { w.why = why; return w }
func (w want) bulkBy(link string) want { w.bulk = link; return w }
func (w want) sized(mtu int) want      { w.mtu = mtu; return w }

// within allows for the 4 bytes of a VLAN tag, which a veth lets through.
func (w want) within(least, most int) want { w.leastMTU, w.mtu = least, most+4; return w }

func (w want) met(p fabric.Path) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(w.send, p.Send) && is(w.receive, p.Receive) && is(w.bulk, p.Bulk) && is(w.device, p.Device) &&
		strings.Contains(p.Why, w.why) && (w.mtu == 0 || p.MTU <= w.mtu && p.MTU >= cmp.Or(w.leastMTU, w.mtu))
}

// expect runs rounds until the path is as wanted and the counters agree with it.
func (c *client) expect(w want) {
	c.t.Helper()
	const echoes = 20
	ctx := bounded(c.t)
	carried := func(link string, xdp, kernel uint64) bool {
		return link == "" || link == "xdp" && xdp >= echoes || link == "udp" && kernel >= echoes
	}
	for deadline := time.Now().Add(hangTimeout / 2); ; time.Sleep(time.Millisecond) {
		labtest.Must(c.t, c.round())
		met, before := w.met(c.Path()), c.Stats()
		for range echoes {
			labtest.Must(c.t, c.echo(ctx, 64))
		}
		after := c.Stats()
		if met && carried(w.send, after.SentXDP-before.SentXDP, after.SentKernel-before.SentKernel) &&
			(carried(w.receive, after.ReceivedXDP-before.ReceivedXDP, after.ReceivedKernel-before.ReceivedKernel) ||
				w.receive == "ring" && after.ReceivedRing-before.ReceivedRing >= echoes) {
			labtest.Must(c.t, c.round())
			return
		}
		if time.Now().After(deadline) {
			c.t.Fatalf("the path is %q with MTU %d, and the counters went from %+v to %+v; want %+v",
				c.Path(), c.Path().MTU, before.Traffic, after.Traffic, w)
		}
	}
}

// during makes a change while rounds are under way, all of which must succeed.
func (c *client) during(change func()) {
	c.t.Helper()
	var changed atomic.Bool
	result := make(chan error, 1)
	go func() {
		err := c.round()
		for err == nil && !changed.Load() {
			err = c.round()
		}
		result <- err
	}()
	func() {
		defer changed.Store(true)
		change()
	}()
	labtest.Must(c.t, <-result)
}

// families runs test for IPv4 and for IPv6. addr picks a host's address of that family.
func families(t *testing.T, test func(t *testing.T, addr func(*lab.Host) netip.Addr)) {
	t.Parallel()
	for name, addr := range map[string]func(*lab.Host) netip.Addr{
		"IPv4": func(h *lab.Host) netip.Addr { return h.IPv4 },
		"IPv6": func(h *lab.Host) netip.Addr { return h.IPv6 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, addr)
		})
	}
}
