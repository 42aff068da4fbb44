package engine

import (
	"errors"
	"net/netip"
	"strings"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/test/memnet"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const testTimeout = 5 * time.Second

// tester is what testing.T and rapid.T share.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// world is some engines on a network in memory, with a clock that tests move.
type world struct {
	tester
	net     memnet.Network
	now     mono.Time
	engines []*Engine
	wiring
	wrap func(transport.Transport) transport.Transport // if set, stands between an engine and its device
}

func newWorld(t tester) *world {
	w := &world{tester: t, now: 1}
	w.net.Clock = func() mono.Time { return w.now }
	return w
}

func (w *world) must(err error) {
	w.Helper()
	w.want(err, nil)
}

func (w *world) want(err, kind error) {
	w.Helper()
	if !errors.Is(err, kind) {
		w.Fatalf("got error %v, want %v", err, kind)
	}
}

func (w *world) open(cfg Config) *Engine {
	w.Helper()
	cfg.Listen, cfg.Now, cfg.Transport.PeerTimeout = true, w.now, testTimeout
	cfg.Seed[0] = byte(len(w.engines))
	e, err := New(cfg, func(cfg transport.Config) (transport.Transport, error) {
		device, err := w.openDevice(cfg)
		if w.wrap != nil {
			device = w.wrap(device)
		}
		return device, err
	})
	w.must(err)
	w.engines = append(w.engines, e)
	return e
}

// run polls the engines given, or all, until they are idle.
func (w *world) run(engines ...*Engine) {
	w.Helper()
	if engines == nil {
		engines = w.engines
	}
	for range 100_000 {
		idle := true
		for _, e := range engines {
			if busy, _ := e.Poll(); busy {
				idle = false
			}
			e.Flush()
		}
		if idle {
			return
		}
	}
	w.Fatalf("the engines never come to rest")
}

func (w *world) wait(d time.Duration, engines ...*Engine) {
	w.run(engines...)
	w.now = w.now.Add(d)
	w.run(engines...)
}

// outcome collects what a callback was given.
type outcome struct {
	calls int
	peer  *Peer
	err   error
}

func (o *outcome) done(err error)               { o.connected(nil, err) }
func (o *outcome) connected(p *Peer, err error) { o.calls, o.peer, o.err = o.calls+1, p, err }

func (w *world) ended(o *outcome, kind error) {
	w.Helper()
	if o.calls != 1 {
		w.Fatalf("the callback ran %d times", o.calls)
	}
	w.want(o.err, kind)
}

func (w *world) dial(from *Engine, addrs ...netip.AddrPort) *outcome {
	o := new(outcome)
	from.Root().Connect(addrs, "", nil, o.connected)
	return o
}

// connect returns the dialer's peer and the listener's.
func (w *world) connect(from, to *Engine) (out, in *Peer) {
	w.Helper()
	o := w.dial(from, to.network.Addr())
	w.run()
	w.ended(o, nil)
	in, err := to.Root().Accept()
	w.must(err)
	return o.peer, in
}

func post(e *Engine, r Request) *Op {
	op := &Op{Request: r}
	e.Root().Post(op)
	return op
}

func (w *world) finished(op *Op, kind error) {
	w.Helper()
	if op.Pending() {
		w.Fatalf("operation of kind %d still waits for %s", op.Kind, op.Waiting())
	}
	w.want(op.Err, kind)
}

func (w *world) pending(op *Op, waitingFor string) {
	w.Helper()
	if !op.Pending() || !strings.HasPrefix(op.Waiting(), waitingFor) {
		w.Fatalf("pending: %v, error %v; want it to wait for %s", op.Pending(), op.Err, waitingFor)
	}
}

func (w *world) share(e *Engine, size int) ([]byte, region.Key) {
	w.Helper()
	r, err := e.Register(make([]byte, size), region.Read|region.Write|region.Atomic, nil)
	w.must(err)
	return r.Bytes, region.NewKey(r.Ref, uint64(size), r.Access)
}

// audit checks e's accounts against its peers.
func (w *world) audit(e *Engine) {
	w.Helper()
	committed, held := 0, 0
	for s := range e.services.All {
		for p := range s.peers.All {
			committed, held = committed+p.window, held+p.held
			if p.owed < 0 || p.held < 0 || p.credit < 0 || p.granted() < 0 {
				w.Fatalf("a peer is overdrawn: %+v %+v", p.receiveCredit, p.sendCredit)
			}
		}
	}
	if b := e.budget; b.committed != committed || b.held != held || committed > b.total {
		w.Fatalf("the peers have %d and hold %d, but the budget is %+v", committed, held, b)
	}
}

// closeAll closes every engine and checks that nothing is left.
func (w *world) closeAll() {
	w.Helper()
	for _, e := range w.engines {
		var o outcome
		e.Close(o.done)
		w.run()
		s := e.root
		if b := e.budget; o.calls != 1 || b.committed != 0 || b.held != 0 || b.peers != 0 || b.borrowers.Len() != 0 ||
			e.timers.Len() != 0 || e.regions.Len() != e.registered ||
			s.peers.Len()+s.unaccepted.Len()+s.unreceived.Len()+s.pending.Len()+len(s.claims)+len(s.shapes) != 0 {
			w.Fatalf("after Close (%+v) something is left: %+v, %+v", o, b, s)
		}
	}
}

// rawPeer speaks frames to an engine by hand.
type rawPeer struct {
	device transport.Transport
	conn   transport.Conn
	got    []frame
	unread []byte
	ended  bool
}

func (w *world) rawDial(to *Engine) *rawPeer {
	r := new(rawPeer)
	var err error
	r.device, err = w.openDevice(transport.Config{Regions: region.NewTable([32]byte{})})
	w.must(err)
	r.conn, err = r.device.Dial(to.network.Addr(), r)
	w.must(err)
	w.run()
	return r
}

func (w *world) say(r *rawPeer, frames ...frame) {
	for _, f := range frames {
		r.conn.Send(f.marshal(), nil)
	}
	w.run()
	r.device.Poll()
	r.device.Poll()
}

func (r *rawPeer) Connected()               {}
func (r *rawPeer) Writable()                {}
func (r *rawPeer) Completed(*transport.RMA) {}
func (r *rawPeer) Ended(error)              { r.ended = true }

func (r *rawPeer) Skipped(n int, _ region.Verdict) { r.Received(make([]byte, n)) }

func (r *rawPeer) Received(b []byte) int {
	r.unread = append(r.unread, b...)
	for f := new(frame); len(r.unread) >= headerSize; f = new(frame) {
		end := headerSize + parseHeader(r.unread).length()
		if end > len(r.unread) {
			break
		}
		f.unmarshal(r.unread[:end])
		r.got, r.unread = append(r.got, *f), r.unread[end:]
	}
	return 0
}

// rawConnect returns a raw peer that e has admitted, and e's peer for it.
func (w *world) rawConnect(e *Engine) (*rawPeer, *Peer) {
	raw := w.rawDial(e)
	w.say(raw, plainCredit, plainHello)
	p, err := e.root.Accept()
	w.must(err)
	return raw, p
}

var plainCredit, plainHello = frame{kind: frameCredit, number: 1 << 20}, frame{kind: frameHello}
