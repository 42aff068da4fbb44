package rdma

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	testTimeout = time.Second
	fakeQueue   = 3
)

// network is devices in memory, with a clock of its own. They have little room,
// end transfers in any order, and fail the test on an access that a real device would refuse.
type network struct {
	t      testing.TB
	now    mono.Time
	rand   *rand.Rand
	limits Limits
	down   bool // frames wait
	nodes  []*node
}

func newNetwork(t testing.TB, seed uint64) *network {
	return &network{t: t, now: 1, rand: rand.New(rand.NewPCG(seed, 0)), limits: Limits{
		MaxTransfer: 100, Window: 250, Offloaded: everyRight,
	}}
}

// node is an endpoint, its device and its application.
type node struct {
	Device // the methods that no test calls
	net    *network
	addr   netip.AddrPort
	e      *endpoint

	incoming  func(Link) LinkEvents
	links     []*fakeLink
	pinned    int
	mute      bool // its frames are lost
	stopped   bool
	failGrant error

	accepted []*peer
	released []*region.Region
}

func (n *network) open(change func(*transport.Config)) *node {
	d := &node{net: n, addr: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), uint16(len(n.nodes)))}
	sleeper, err := poller.New()
	if err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { sleeper.Close() })
	cfg := transport.Config{
		Name: "fake", PeerTimeout: testTimeout, MaxConns: 8, Poller: sleeper, Regions: region.NewTable([32]byte{byte(len(n.nodes))}),
		Options: map[string]string{OptionAuthOnly: "yes"},
		Accept: func(c transport.Conn) transport.Events {
			c.Admit()
			d.accepted = append(d.accepted, &peer{Conn: c, t: n.t, connected: true})
			return d.accepted[len(d.accepted)-1]
		},
		Released: func(r *region.Region) { d.released = append(d.released, r) },
	}
	if change != nil {
		change(&cfg)
	}
	b, err := Open(cfg, func(cfg transport.Config, _ *Worker, incoming func(Link) LinkEvents) (Device, error) {
		if cfg.Secret != nil || len(cfg.Options) > 0 {
			n.t.Error("the device was shown the Secret or its option")
		}
		d.incoming = incoming
		return d, nil
	})
	if err != nil {
		n.t.Fatal(err)
	}
	d.e = b.(*endpoint)
	d.e.clock = func() mono.Time { return n.now }
	d.e.worker.spawn = func(run func()) { run() } // so that a seed decides everything
	n.nodes = append(n.nodes, d)
	return d
}

func (n *network) step() {
	n.now = n.now.Add(time.Millisecond)
	for _, d := range n.nodes {
		if !d.stopped {
			d.e.Poll()
		}
	}
}

func (n *network) run(d time.Duration) {
	for end := n.now.Add(d); n.now < end; {
		n.step()
	}
}

// until steps until done, which must be within PeerTimeout, a keepalive's interval and a probe's.
func (n *network) until(what string, done func() bool) {
	n.t.Helper()
	for end := n.now.Add(testTimeout + 2*testTimeout/keepalivesPerTimeout); !done(); n.step() {
		if n.now > end {
			n.t.Fatalf("not within PeerTimeout: %s", what)
		}
	}
}

// dial returns once the attempt has succeeded or failed.
func (d *node) dial(to *node) *peer {
	p := &peer{t: d.net.t}
	var err error
	if p.Conn, err = d.e.Dial(to.addr, p); err != nil {
		d.net.t.Fatal(err)
	}
	d.net.until("connected or ended", func() bool { return p.connected || p.ended })
	return p
}

// pair returns two nodes, and each one's peer.
func pair(t testing.TB, seed uint64) (a, b *node, ab, ba *peer) {
	n := newNetwork(t, seed)
	a, b = n.open(nil), n.open(nil)
	ab = a.dial(b)
	return a, b, ab, b.accepted[0]
}

func (d *node) share(size int, rights region.Access) *region.Region {
	r := &region.Region{Bytes: make([]byte, size), Access: rights}
	if d.net.rand.IntN(2) == 0 { // otherwise it is like a message's source
		r.Device, _ = d.Pin(r.Bytes, rights)
	}
	d.e.cfg.Regions.Add(r)
	if err := d.e.Register(r); err != nil {
		d.net.t.Fatal(err)
	}
	return r
}

func (d *node) withdraw(r *region.Region) bool {
	d.e.cfg.Regions.Remove(r)
	return d.e.Deregister(r)
}

// do runs one operation to its end.
func (d *node) do(p *peer, op transport.RMA) *transport.RMA {
	d.net.t.Helper()
	p.Post(&op)
	d.await(p, &op)
	return &op
}

func (d *node) await(p *peer, op *transport.RMA) {
	d.net.t.Helper()
	d.net.until("completed", func() bool { return slices.Contains(p.completed, op) })
}

// peer records a connection's events.
type peer struct {
	transport.Conn
	t                          testing.TB
	connected, writable, ended bool
	why                        error
	messages                   []string
	completed                  []*transport.RMA
}

func (p *peer) live() {
	if p.ended {
		p.t.Error("an event after Ended")
	}
}

func (p *peer) Connected()      { p.live(); p.connected = true; p.Admit() }
func (p *peer) Writable()       { p.live(); p.writable = true }
func (p *peer) Ended(why error) { p.live(); p.ended, p.why = true, why }

func (p *peer) Skipped(int, region.Verdict) { p.t.Error("bytes were skipped") }
func (p *peer) Cancel(op *transport.RMA)    { p.Conn.(transport.RMAConn).Cancel(op) }

func (p *peer) Post(op *transport.RMA) {
	if !p.Conn.(transport.RMAConn).Post(op) {
		p.t.Fatal("an access was not taken")
	}
}

func (p *peer) Received(b []byte) int {
	p.live()
	p.messages = append(p.messages, string(b))
	return 1
}

func (p *peer) Completed(op *transport.RMA) {
	if p.live(); slices.Contains(p.completed, op) {
		p.t.Error("an operation completed twice")
	}
	p.completed = append(p.completed, op)
}

func (d *node) Limits() Limits { return d.net.limits }

func (d *node) Pin([]byte, region.Access) (any, error) { d.pinned++; return d, nil }

func (d *node) Unpin(any) { d.pinned-- }

func (d *node) Attach(*region.Region) {}

func (d *node) Detach(r *region.Region) {
	for _, l := range d.links {
		if l.grants[fakeKey(r)] == r {
			d.net.t.Error("a granted region was deregistered")
		}
	}
}

func (d *node) Close() error { return nil }

func (d *node) Dial(to netip.AddrPort, ev LinkEvents) (Link, error) {
	near := &fakeLink{d: d, ev: ev, grants: map[uint64]*region.Region{}}
	near.far = &fakeLink{d: d.net.nodes[to.Port()], far: near, grants: map[uint64]*region.Region{}}
	d.links, near.far.d.links = append(d.links, near), append(near.far.d.links, near.far)
	return near, nil
}

func (d *node) Poll(mono.Time) bool {
	for _, l := range d.links {
		l.poll()
	}
	return false
}

type fakeLink struct {
	d                       *node
	far                     *fakeLink
	ev                      LinkEvents
	connected, full, closed bool
	inbox                   [][]byte
	transfers               []*Transfer
	grants                  map[uint64]*region.Region
	granted                 int
}

func (l *fakeLink) poll() {
	switch {
	case l.closed:
		return
	case l.ev == nil:
		l.connected = true
		if l.ev = l.d.incoming(l); l.ev == nil {
			l.closed = true
			return
		}
	case l.far.closed && !l.connected:
		l.ev.Failed(transport.Faultf(transport.ErrRefused, "refused"))
	case l.far.closed:
		l.ev.Failed(transport.Faultf(transport.ErrPeerLost, "cut"))
	case !l.connected && l.far.connected:
		l.connected = true
		l.ev.Connected()
	}
	for len(l.inbox) > 0 && !l.closed {
		frame := l.inbox[0]
		l.inbox = l.inbox[1:]
		l.ev.Frame(frame)
	}
	if n := len(l.transfers); n > 0 && !l.closed && !l.far.d.stopped {
		i := l.d.net.rand.IntN(n)
		t := l.transfers[i]
		l.transfers = slices.Delete(l.transfers, i, i+1)
		l.far.serve(t)
		l.ev.Done(t)
	}
	if l.full && !l.closed && !l.d.net.down {
		l.full = false
		l.ev.Writable()
	}
}

const fakeBase = 1 << 40

func fakeKey(r *region.Region) uint64 { return le.Uint64(r.Ref.Token[:]) }

func (l *fakeLink) serve(t *Transfer) {
	r, off := l.grants[t.Key], t.Addr-fakeBase
	n := uint64(t.size())
	if r == nil || t.Verb.Needs()&l.d.e.limits.Offloaded == 0 || n == 0 || n > 100 || region.Check(uint64(len(r.Bytes)), r.Access, off, n, t.Verb.Needs()) != region.OK {
		l.d.net.t.Fatalf("the device was handed the bad access %+v", t)
	}
	switch mem := r.Bytes[off:]; t.Verb {
	case transport.Write:
		copy(mem, t.Buf)
	case transport.Read:
		copy(t.Buf, mem)
	case transport.FetchAdd:
		t.Result = region.FetchAdd(mem, t.Operand)
	case transport.CompareSwap:
		t.Result = region.CompareSwap(mem, t.Expect, t.Operand)
	}
}

func (l *fakeLink) Send(head, body []byte) bool {
	if len(l.far.inbox) >= fakeQueue || l.d.net.down {
		l.full = true
		return false
	}
	if !l.d.mute {
		l.far.inbox = append(l.far.inbox, slices.Concat(head, body))
	}
	return true
}

var errUnpinnable = errors.New("cannot pin")

func (l *fakeLink) Post(t *Transfer) (bool, error) {
	if string(t.Buf) == errUnpinnable.Error() {
		return false, errUnpinnable
	}
	if len(l.transfers) >= fakeQueue {
		l.full = true
		return false, nil
	}
	l.transfers = append(l.transfers, t)
	return true, nil
}

func (l *fakeLink) Grant(r *region.Region, done func(Grant, error)) {
	grant := func() {
		if l.d.failGrant != nil {
			done(Grant{}, l.d.failGrant)
			return
		}
		if r.Device == nil {
			r.Device, _ = l.d.Pin(r.Bytes, r.Access)
		}
		l.granted++
		l.grants[fakeKey(r)] = r
		done(Grant{Key{Base: fakeBase, Value: fakeKey(r)}, func() { delete(l.grants, fakeKey(r)) }}, nil)
	}
	if r.Device != nil {
		grant()
	} else {
		l.d.e.worker.Do(func() {}, grant)
	}
}

func (l *fakeLink) Probe() {}

func (l *fakeLink) Info() transport.ConnInfo { return transport.ConnInfo{Remote: l.far.d.addr} }

func (l *fakeLink) Close() {
	if l.closed {
		l.d.net.t.Error("a link was closed twice")
	}
	l.closed = true
}
