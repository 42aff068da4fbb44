// Package engine is the endpoint's logic, written once for every transport:
// frames, admission, tag matching, credits, rendezvous, order and the close handshake.
//
// It is a deterministic state machine with no goroutine, lock or clock. Its
// driver calls Poll and then Flush, and Flush after any batch of other calls.
// Callbacks run inside those calls, and must not call back in.
//
// A message leaves by send.go and writer.go, and arrives by reader.go, receive.go
// and match.go. Long ones also pass through rendezvous.go, and then are read like
// any remote memory: by initiator.go, target.go and transfer.go.
package engine

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// The fixed limits, and the defaults of the others.
const (
	MaxEager   = 16 << 10
	MaxSize    = 1 << 30
	MaxHello   = 1 << 10
	MaxName    = 64
	MaxRegions = 1 << 16

	DefaultPeers  = 4096
	DefaultBudget = 256 << 20
	MinBudget     = 1 << 20
)

// Config is what an Engine is made with.
type Config struct {
	// Transport is passed to the opener, after New has filled in Regions, MaxConns,
	// Budget, Accept and Released. Its PeerTimeout must be set.
	Transport transport.Config
	// Listen is whether to accept peers.
	Listen bool
	// MaxPeers and Budget have defaults. The transport gets a quarter of Budget.
	MaxPeers, Budget int
	// Seed decides the regions' tokens.
	Seed [32]byte
	// Now is the time, until the first Poll.
	Now mono.Time
}

// Engine is one transport with its services, peers and regions.
type Engine struct {
	// transports starts with network, and with those that a dial falls back on. Each peer belongs to one.
	transports []transport.Transport
	fallbacks  []transport.Transport
	bulk       transport.Bulk // one of them, or nil
	network    transport.Transport
	self       transport.Transport // nil until needed

	config  Config
	log     *slog.Logger
	now     mono.Time
	timers  container.Timers[func()]
	budget  budget
	salt    uint64 // seeds the indexes
	counter uint64 // numbers peers, operations and messages in order
	events  uint64 // counts frames and completions
	queued  bool   // the transport was given something since Flush
	head    []byte // scratch for the frame being sent
	scratch []byte // and for a body that must be put together
	active  activity
	// abandoned holds the accesses that end at the next Poll.
	abandoned container.Queue[abandonedOp]

	lost        map[transport.Loss]uint64
	nextWarning mono.Time // of a backlog

	root      *Service
	named     map[string]*Service
	services  container.List[Service]
	admitting int // Admit calls that are yet to be answered

	regions    *region.Table
	registered int // the regions that are the user's
	releases   container.List[release]
	releasing  map[*region.Region]*release
}

// New opens the network's transport and its fallbacks, and returns their engine.
func New(cfg Config, opens ...transport.Opener) (*Engine, error) {
	budget, err := newBudget(&cfg)
	if err != nil {
		return nil, err
	}
	var seed [32]byte
	random := rand.NewChaCha8(cfg.Seed)
	for i := 0; i < len(seed); i += 8 {
		binary.LittleEndian.PutUint64(seed[i:], random.Uint64())
	}
	if cfg.Transport.Logger == nil {
		cfg.Transport.Logger = slog.New(slog.DiscardHandler)
	}
	e := &Engine{
		config: cfg, log: cfg.Transport.Logger, now: cfg.Now, budget: budget, salt: random.Uint64(),
		head: make([]byte, 0, 128), regions: region.NewTable(seed),
		lost: map[transport.Loss]uint64{}, named: map[string]*Service{}, releasing: map[*region.Region]*release{},
	}
	e.root = e.newService("", cfg.Listen)
	device := cfg.Transport
	device.Regions, device.Released, device.Budget = e.regions, e.released, cfg.Budget/4
	// The spare connections are for telling a dialer that there is no room, and for close handshakes.
	device.MaxConns = cfg.MaxPeers + max(64, cfg.MaxPeers/4)
	spare := device.Budget / 8 // for each fallback
	device.Budget -= spare * (len(opens) - 1)
	for i, open := range opens {
		if device.Accept = nil; cfg.Listen {
			device.Accept = func(conn transport.Conn) transport.Events { return e.accept(e.transports[i], conn) }
		}
		t, err := open(device)
		if err != nil {
			_ = e.CloseTransports() // the first error is the one that matters
			return nil, err
		}
		if bulk, ok := t.(transport.Bulk); ok {
			e.bulk = bulk
		}
		e.transports = append(e.transports, t)
		device.Listen, device.Budget = netip.AddrPortFrom(device.Listen.Addr(), t.Addr().Port()), spare
	}
	e.network, e.fallbacks = e.transports[0], e.transports[1:]
	return e, nil
}

// Info is the network's, with the counts of its fallbacks.
func (e *Engine) Info() transport.Info {
	info := e.network.Info()
	for _, t := range e.fallbacks {
		info.Add(t.Info())
	}
	return info
}

// CloseTransports is their Close.
func (e *Engine) CloseTransports() (err error) {
	for _, t := range slices.Backward(e.transports) {
		err = errors.Join(err, t.Close())
	}
	return err
}

// Network returns the transport that New opened.
func (e *Engine) Network() transport.Transport { return e.network }

// Root returns the service that dialers reach when they name none.
func (e *Engine) Root() *Service { return e.root }

// Services yields the services that have not finished closing, oldest first.
func (e *Engine) Services(yield func(*Service) bool) { e.services.All(yield) }

// Config returns the configuration, with the defaults filled in.
func (e *Engine) Config() Config { return e.config }

// Buffered is the memory that unreceived messages hold.
func (e *Engine) Buffered() int { return e.budget.held }

// Poll takes one batch from each transport and runs due timers.
func (e *Engine) Poll() (busy bool, now mono.Time) {
	for _, t := range e.transports {
		found, at := t.Poll()
		busy, e.now = busy || found, max(e.now, at)
	}
	if e.timers.Due() <= e.now || e.abandoned.Len() > 0 {
		e.runTimers()
		e.completeAbandoned()
		busy = true
	}
	return busy, e.now
}

// Work counts frames, completions and accesses by peers. Unlike Poll's busy it
// does not move for keepalives.
func (e *Engine) Work() uint64 { return e.events + e.regions.Hits() }

// Queued tells whether Flush has anything new to hand over.
func (e *Engine) Queued() bool { return e.queued }

// Flush has the transports send what has been queued.
func (e *Engine) Flush() {
	e.queued = false
	for _, t := range e.transports {
		t.Flush()
	}
}

// Due is when Poll is next needed, even if nothing arrives.
func (e *Engine) Due() mono.Time { return e.earliest(transport.Transport.Due) }

// Arm is Due before a sleep on the poller.
func (e *Engine) Arm() mono.Time { return e.earliest(transport.Transport.Arm) }

func (e *Engine) earliest(ask func(transport.Transport) mono.Time) mono.Time {
	if e.abandoned.Len() > 0 {
		return 0
	}
	due := e.timers.Due()
	for _, t := range e.transports {
		due = min(due, ask(t))
	}
	return due
}

// Advance tells the time. Deadlines and ages count from the last Poll or
// Advance, so call it first when the last Poll may be long ago.
func (e *Engine) Advance(now mono.Time) { e.now = max(e.now, now) }

// Now is the time of the last Poll or Advance.
func (e *Engine) Now() mono.Time { return e.now }

func (e *Engine) next() uint64 {
	e.counter++
	return e.counter
}

// Close closes every service, and calls done when their peers have ended. The
// driver then calls CloseTransports and Finish.
func (e *Engine) Close(done func(error)) {
	all := gather{left: 1, done: done}
	for s := range e.services.All {
		all.left++
		s.Close(all.one)
	}
	all.one(nil)
}

// gather calls done, with the first error, when one has been called left times.
type gather struct {
	left int
	err  error
	done func(error)
}

func (g *gather) one(err error) {
	if g.err == nil {
		g.err = err
	}
	if g.left--; g.left == 0 {
		g.done(g.err)
	}
}
