//go:build ofi && linux && cgo

package ofi

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// maxReceives are kept posted. They are used in turn, so more would only miss
	// the cache; a provider holds what finds none.
	maxReceives = 32
	// maxEvents bounds those taken in one Poll.
	maxEvents = 64
	// transferWindow is the bytes in flight to one peer.
	transferWindow = 2 << 20
)

// device is a rdma.Device.
type device struct {
	cfg      transport.Config
	worker   *rdma.Worker
	profile  *profile
	provider *provider
	layered  bool // over rxm
	incoming func(rdma.Link) rdma.LinkEvents
	listener *net.TCPListener
	bound    netip.Addr // of a provider that runs over IP
	addr     netip.AddrPort

	now       mono.Time
	activity  activity
	links     map[uint64]*link
	addresses map[string]*address
	removed   []*address // whose operations the provider has dropped, the oldest first
	broken    error      // the provider's queue has failed

	slots      slots
	operations int     // posted for open links
	abandoned  int     // bytes of slots that the provider has of closed links
	receiving  int     // posted receives
	unposted   []*slot // receives to post again
	buffered   int     // bytes of stream buffers that links hold

	dirty, waiting []*link
	retrying       []*link
	retriedAt      mono.Time
	progressed     bool // there may be room since the last retry

	// The bootstrap's goroutines share only these, and what never changes.
	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup
	mu         sync.Mutex
	drops      map[string]uint64
}

func openDevice(cfg transport.Config, worker *rdma.Worker, incoming func(rdma.Link) rdma.LinkEvents) (rdma.Device, error) {
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		return nil, transport.Faultf(transport.ErrUnsupported, "libfabric's atomics would be big-endian on this host")
	}
	p, err := newProfile(&cfg)
	if err == nil {
		err = loadLibrary()
	}
	if err != nil {
		return nil, err
	}
	if cachesRegistrations() {
		p.avoidCache()
	}
	d := &device{
		cfg: cfg, worker: worker, profile: p, incoming: incoming, now: mono.Now(),
		links: map[uint64]*link{}, addresses: map[string]*address{}, drops: map[string]uint64{},
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	if err = d.openListener(); err == nil {
		err = d.openFabric()
	}
	if err != nil {
		_ = d.Close() // the first error says more
		return nil, err
	}
	d.goroutines.Go(d.listen)
	return d, nil
}

func (d *device) openListener() error {
	at := d.cfg.Listen
	network := "tcp"
	if at.Addr().Is4() {
		network = "tcp4"
	}
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(d.ctx, network, net.TCPAddrFromAddrPort(at).String())
	if err != nil {
		if call, ok := errors.AsType[*os.SyscallError](err); ok {
			err = call.Err
		}
		return transport.Faultf(err, "cannot listen on TCP at %s: %v", net.TCPAddrFromAddrPort(at), err).
			Try("choose a free port, and an address of this host")
	}
	d.listener = listener.(*net.TCPListener)
	return d.locate(unmap(listener.Addr().(*net.TCPAddr).AddrPort()))
}

func (d *device) openFabric() (err error) {
	if d.provider, err = openProvider(d.profile, d.bound); err != nil {
		return err
	}
	d.layered = strings.HasSuffix(d.provider.title, ";ofi_rxm")
	if d.provider.waitFD >= 0 {
		if err = d.cfg.Poller.Add(d.provider.waitFD); err != nil {
			return err
		}
	}
	if d.profile.overIP {
		d.slots.open(nil, nil)
	} else {
		d.slots.open(d.provider, d.worker)
	}
	// No first packet should wait for the worker. The receives take a slab of the largest.
	for _, class := range []int{0, 1, 2, classOf(maxPacket), classOf(maxPacket)} {
		if err := d.slots.pools[class].Grow(); err != nil {
			return err
		}
	}
	for range maxReceives {
		if err := d.addReceive(); err != nil {
			return err
		}
	}
	d.postReceives()
	if d.layered && d.profile.overIP {
		d.warmUp()
	}
	return d.broken
}

// addReceive has one more receive kept posted, if the queue and an eighth of the budget allow.
func (d *device) addReceive() error {
	if n := d.receiving + len(d.unposted); n > 0 && n >= min(d.provider.recvQueue, d.cfg.Budget/8/maxPacket) {
		return nil
	}
	s, err := d.slots.take(maxPacket)
	if s != nil {
		d.unposted = append(d.unposted, s)
	}
	return err
}

func (d *device) Addr() netip.AddrPort { return d.addr }

func (d *device) Limits() rdma.Limits {
	return rdma.Limits{
		MaxTransfer: min(maxTransfer, d.provider.maxSize-slotSlack), Window: transferWindow, Offloaded: d.profile.offloaded,
	}
}

func (d *device) Info() transport.Info {
	d.mu.Lock()
	defer d.mu.Unlock()
	return transport.Info{CoherentAtomics: d.profile.offloaded&region.Atomic == 0, Buffered: d.slots.used + d.buffered, Drops: maps.Clone(d.drops)}
}

// usable returns why no more links can be made, or nil.
func (d *device) usable() error {
	if d.broken == nil && d.abandoned > max(d.cfg.Budget, 16*maxLinkBytes) {
		return transport.Faultf(transport.ErrLimit, "%s has not given back %d bytes of operations to lost peers", d.provider.title, d.abandoned).
			Try("open a new endpoint")
	}
	return d.broken
}

// drop counts something that was discarded. It needs no lock.
func (d *device) drop(reason string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.drops[reason]++
}

// later has Poll call f. It needs no lock.
func (d *device) later(f func()) {
	d.worker.Later(func() {
		f()
		d.progressed, d.activity.active = true, d.now
	})
}

func (d *device) Poll(now mono.Time) bool {
	if now.Sub(d.now) > d.cfg.PeerTimeout/2 {
		d.resume(now)
	}
	d.now = now
	d.postReceives()
	n, err := d.provider.poll()
	if err != nil {
		d.failAll("reading the completion queue", err)
	}
	for i := range n {
		d.complete(d.provider.completion(i))
	}
	if d.profile.efa && n == 0 {
		d.takeEvents()
		d.reclaim()
	}
	busy := n > 0
	d.progressed = d.progressed || busy
	if len(d.waiting) > 0 && (d.progressed || now.Sub(d.retriedAt) >= retryInterval) {
		d.retry()
	}
	return d.noteActivity(busy)
}

// takeEvents empties the event queue, where efa reports what failed of its own
// packets. None belongs to an operation, and keepalives find the peer that is lost.
func (d *device) takeEvents() {
	for range maxEvents {
		err := d.provider.eventError()
		if err == nil {
			return
		}
		d.drop("provider_error")
		d.cfg.Logger.Debug("the provider reported on no operation", "error", err)
	}
}

// resume follows a pause of this process, which counts against no peer. Some may
// have given it up meanwhile, and nothing that they had posted may be applied.
func (d *device) resume(now mono.Time) {
	for _, l := range d.links {
		l.probingSince, l.refusedAt = now, 0
		if l.peer != nil && l.conn.peerClosed() {
			l.lost()
		}
	}
}

func (d *device) complete(context uintptr, n int, err error) {
	s := d.slots.byContext[context]
	switch {
	case s == nil || !s.posted:
		d.drop("provider_error")
		d.cfg.Logger.Debug("the provider reported on no operation", "error", err)
	case s.peer == nil:
		s.posted = false
		d.receive(s.data[:min(n, maxPacket)], err)
		d.receiving--
		d.unposted = append(d.unposted, s)
	case s.link != nil:
		s.peer.posted--
		s.link.completed(s, err)
	default:
		d.takeBack(s)
	}
}

// takeBack frees a slot of a closed link.
func (d *device) takeBack(s *slot) {
	s.peer.posted--
	d.forget(s.peer)
	d.abandoned -= len(s.data)
	d.slots.give(s)
}

func (d *device) receive(packet []byte, err error) {
	if err == nil && len(packet) == 0 { // warmUp's
		return
	}
	if err != nil || len(packet) < headerSize {
		d.drop("bad_packet")
		return
	}
	h := parseHeader(packet)
	if l := d.links[h.link]; l != nil && l.peer != nil {
		l.heard = d.now
		l.receive(h, packet[headerSize:])
	} else {
		d.drop("unknown_link")
	}
}

// postReceives is left until the next Poll, so that a reply does not wait for it.
func (d *device) postReceives() {
	for n := len(d.unposted); n > 0 && d.broken == nil; n-- {
		s := d.unposted[n-1]
		if err := d.provider.post(verbRecv, s, maxPacket, 0, 0, 0); err != 0 {
			if err != errAgain {
				d.failAll("posting a receive", err)
			}
			return
		}
		s.posted, d.unposted = true, d.unposted[:n-1]
		d.receiving++
	}
}

// failAll fails every link, for a fault that is none's in particular.
func (d *device) failAll(doing string, err error) {
	if d.broken != nil {
		return
	}
	d.broken = transport.Faultf(transport.ErrPeerLost, "%s failed in %s: %v", d.provider.title, doing, err).Try("open a new endpoint")
	for _, l := range d.links {
		l.failure = d.broken
		l.wait()
	}
}

func (d *device) retry() {
	d.retriedAt, d.progressed = d.now, false
	d.retrying, d.waiting = d.waiting, d.retrying[:0]
	for _, l := range d.retrying {
		l.waiting = false
		l.retry()
	}
	clear(d.retrying)
}

func (d *device) Flush() {
	for i, l := range d.dirty {
		l.dirty, d.dirty[i] = false, nil
		if !l.closed {
			l.flush()
		}
	}
	d.dirty = d.dirty[:0]
}
