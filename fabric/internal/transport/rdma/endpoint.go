package rdma

import (
	"maps"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// OptionAuthOnly is the option by which a caller accepts that a Secret
// authenticates peers and encrypts nothing.
const OptionAuthOnly = "auth-only"

// endpoint is a Device as a transport.Transport.
type endpoint struct {
	Device
	cfg    transport.Config
	limits Limits
	clock  func() mono.Time
	worker *Worker

	now       mono.Time // of the last Poll
	nextSweep mono.Time
	conns     map[*conn]struct{}
	holders   map[*region.Region]*holders

	// Calls raise no events, so these wait for the end of the next Poll.
	scheduled []*conn
	released  []*region.Region

	accesses map[*transport.RMA]*access
	scratch  []byte // for one frame
}

// Open opens a device and returns it as a transport.
func Open(cfg transport.Config, open Opener) (transport.Transport, error) {
	authOnly, err := Switch(cfg.Options, OptionAuthOnly)
	if err != nil {
		return nil, err
	}
	if len(cfg.Secret) > 0 && !authOnly {
		return nil, transport.Faultf(transport.ErrUnsupported, "the %s back end cannot encrypt, so a Secret would only authenticate peers", cfg.Name).
			Try("set the option %s=true to accept that, or leave the Secret out", OptionAuthOnly)
	}
	e := &endpoint{
		cfg: cfg, clock: mono.Now, nextSweep: mono.Never, worker: NewWorker(cfg.Poller.Wake),
		conns: map[*conn]struct{}{}, holders: map[*region.Region]*holders{}, accesses: map[*transport.RMA]*access{},
	}
	cfg.Secret = nil
	cfg.Options = maps.Clone(cfg.Options)
	delete(cfg.Options, OptionAuthOnly)
	var incoming func(Link) LinkEvents
	if cfg.Accept != nil {
		incoming = e.incoming
	}
	if e.Device, err = open(cfg, e.worker, incoming); err != nil {
		return nil, err
	}
	e.limits = e.Limits()
	return e, nil
}

// Switch reads an option that is on or off. One that is absent is off.
func Switch(options map[string]string, name string) (bool, error) {
	value, set := options[name]
	if !set {
		return false, nil
	}
	switch strings.ToLower(strings.TrimSpace(value)) {
	case "true", "t", "yes", "y", "on", "1":
		return true, nil
	case "false", "f", "no", "n", "off", "0":
		return false, nil
	}
	return false, transport.Faultf(transport.ErrInvalid, "the option %s is %q", name, value).Try("use true or false")
}

// Number reads an option that is a whole number, in decimal or after 0x. One that is absent is -1.
func Number(options map[string]string, name string, least, most int) (int, error) {
	value, set := options[name]
	if !set {
		return -1, nil
	}
	digits, hex := strings.CutPrefix(strings.ToLower(strings.TrimSpace(value)), "0x")
	base := 10
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 31)
	if err != nil || int(n) < least || int(n) > most {
		return -1, transport.Faultf(transport.ErrInvalid, "the option %s is %q", name, value).Try("use a number from %d to %d", least, most)
	}
	return int(n), nil
}

func (e *endpoint) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	if len(e.conns) >= e.cfg.MaxConns {
		return nil, transport.Faultf(transport.ErrLimit, "the endpoint has its limit of %d connections", e.cfg.MaxConns).
			Try("close some peers or raise MaxPeers")
	}
	c := &conn{e: e, ev: ev, state: dialing}
	var err error
	if c.link, err = e.Device.Dial(to, (*linkEvents)(c)); err != nil {
		return nil, err
	}
	e.add(c)
	return c, nil
}

func (e *endpoint) incoming(link Link) LinkEvents {
	if len(e.conns) >= e.cfg.MaxConns {
		return nil
	}
	c := &conn{e: e, link: link, state: awaitHello}
	e.add(c)
	return (*linkEvents)(c)
}

func (e *endpoint) add(c *conn) {
	e.conns[c] = struct{}{}
	c.heard, c.asked = e.clock(), mono.Never
	c.deadline = c.heard.Add(e.cfg.PeerTimeout)
	c.setPeerTimeout(e.cfg.PeerTimeout)
}

func (e *endpoint) Poll() (bool, mono.Time) {
	e.now = e.clock()
	busy := e.Device.Poll(e.now)
	busy = e.worker.Poll() || busy
	if e.now >= e.nextSweep {
		e.sweep()
	}
	for e.hasEvents() {
		busy = true
		e.raiseEvents()
	}
	return busy, e.now
}

func (e *endpoint) hasEvents() bool { return len(e.scheduled)+len(e.released) > 0 }

// raiseEvents indexes its lists because events add to them.
func (e *endpoint) raiseEvents() {
	for i := 0; i < len(e.scheduled); i++ {
		e.scheduled[i].raiseEvents()
		e.scheduled[i] = nil
	}
	e.scheduled = e.scheduled[:0]
	for i := 0; i < len(e.released); i++ {
		e.cfg.Released(e.released[i])
		e.released[i] = nil
	}
	e.released = e.released[:0]
}

func (e *endpoint) Arm() mono.Time { return min(e.due(), e.Device.Arm()) }

func (e *endpoint) Due() mono.Time { return min(e.due(), e.Device.Due()) }

func (e *endpoint) due() mono.Time {
	if e.hasEvents() || e.worker.Ready() {
		return e.now
	}
	return e.nextSweep
}

func (e *endpoint) Close() error {
	e.cfg.MaxConns = 0 // a dialer may be waiting in the worker
	for c := range e.conns {
		c.cut(nil)
	}
	e.worker.Drain()
	for r := range e.holders {
		e.release(r)
	}
	e.worker.Drain()
	return e.Device.Close()
}

// millis rounds a timeout to the unit and range of the frames.
func millis(d time.Duration) uint32 { return uint32(min(max(d.Milliseconds(), 1), 1<<32-1)) }
