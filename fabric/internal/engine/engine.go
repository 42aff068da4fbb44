// Package engine is the endpoint's logic, written once for every back end:
// admission, tag matching, credits, rendezvous, ordering and the farewell.
//
// It is a deterministic state machine with no goroutine, lock or clock. Its
// driver calls Poll and then Transmit, and Transmit after any batch of other
// calls. Callbacks run inside those calls, and must not call back in.
//
// A message travels through op.go, send.go, frame.go, the back end, peer.go,
// receive.go and match.go. Long ones also pass through rendezvous.go.
package engine

import (
	"encoding/binary"
	"log/slog"
	"math/rand/v2"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/self"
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
	// Backend is passed to the opener, after New has filled in Regions, MaxConns,
	// Budget, Accept and Released. Its PeerTimeout must be set.
	Backend transport.Config
	// Listen is whether to accept peers.
	Listen bool
	// MaxPeers and Budget have defaults. The back end gets a quarter of Budget.
	MaxPeers, Budget int
	// Seed decides the regions' tokens.
	Seed [32]byte
	// Now is the time, until the first Poll.
	Now mono.Time
}

// Engine is one back end with its services, peers and regions.
type Engine struct {
	device  transport.Backend
	mirror  *self.Device // carries the services' traffic to themselves; nil until needed
	config  Config
	log     *slog.Logger
	now     mono.Time
	timers  timerHeap
	budget  budget
	salt    uint64 // seeds the indexes
	counter uint64 // numbers peers, operations and messages in order
	events  uint64 // counts frames and completions
	queued  bool   // the back end was given something since Transmit
	head    []byte // scratch for the frame being sent

	root      *Service
	named     map[string]*Service
	services  container.List[Service]
	admitting int // Admit calls that are yet to be answered

	regions    *region.Table
	registered int // the regions that are the user's
	releases   container.List[release]
	releasing  map[*region.Region]*release
}

// New opens a back end and returns its engine.
func New(cfg Config, open transport.Opener) (*Engine, error) {
	budget, err := newBudget(&cfg)
	if err != nil {
		return nil, err
	}
	var seed [32]byte
	random := rand.NewChaCha8(cfg.Seed)
	for i := 0; i < len(seed); i += 8 {
		binary.LittleEndian.PutUint64(seed[i:], random.Uint64())
	}
	if cfg.Backend.Logger == nil {
		cfg.Backend.Logger = slog.New(slog.DiscardHandler)
	}
	e := &Engine{
		config: cfg, log: cfg.Backend.Logger, now: cfg.Now, budget: budget, salt: random.Uint64(),
		head: make([]byte, 0, 128), regions: region.NewTable(seed),
		named: map[string]*Service{}, releasing: map[*region.Region]*release{},
	}
	e.root = e.newService("", cfg.Listen)
	device := cfg.Backend
	device.Regions, device.Released, device.Budget = e.regions, e.released, cfg.Budget/4
	// The spare connections are for telling a dialer that there is no room, and for farewells.
	device.MaxConns = cfg.MaxPeers + max(64, cfg.MaxPeers/4)
	device.Accept = nil
	if cfg.Listen {
		device.Accept = e.accept
	}
	if e.device, err = open(device); err != nil {
		return nil, err
	}
	return e, nil
}

// Backend returns the back end, for Addr, Info, Alloc, Sleep, Wake and Close.
func (e *Engine) Backend() transport.Backend { return e.device }

// Root returns the service that dialers reach when they name none.
func (e *Engine) Root() *Service { return e.root }

// Services yields the services that have not finished closing, oldest first.
func (e *Engine) Services(yield func(*Service) bool) { e.services.All(yield) }

// Config returns the configuration, with the defaults filled in.
func (e *Engine) Config() Config { return e.config }

// Buffered is the memory that unreceived messages hold.
func (e *Engine) Buffered() int { return e.budget.held }

// Poll takes one batch from the back end and runs due timers.
func (e *Engine) Poll() (busy bool, now mono.Time) {
	busy, now = e.device.Poll()
	e.now = now
	if e.timers.due() <= now {
		e.runTimers()
		busy = true
	}
	e.settle()
	return busy, now
}

// Work counts frames, completions and accesses by peers. Unlike Poll's busy it
// does not move for keepalives.
func (e *Engine) Work() uint64 { return e.events + e.regions.Hits() }

// Queued tells whether Transmit has anything new to hand over.
func (e *Engine) Queued() bool { return e.queued }

// Transmit hands the device what has been queued.
func (e *Engine) Transmit() {
	e.queued = false
	e.device.Transmit()
}

// Arm is the back end's Arm, with the engine's own timers.
func (e *Engine) Arm() mono.Time { return min(e.device.Arm(), e.timers.due()) }

// Due is the back end's Due, with the engine's own timers.
func (e *Engine) Due() mono.Time { return min(e.device.Due(), e.timers.due()) }

// Advance tells the time. Deadlines and ages count from the last Poll or
// Advance, so call it first when the last Poll may be long ago.
func (e *Engine) Advance(now mono.Time) { e.now = max(e.now, now) }

// Now is the time of the last Poll or Advance.
func (e *Engine) Now() mono.Time { return e.now }

func (e *Engine) next() uint64 {
	e.counter++
	return e.counter
}

// settle ends each call by delivering what the engine has sent to itself.
func (e *Engine) settle() {
	for busy := e.mirror != nil; busy; {
		busy = e.mirror.Deliver()
	}
}

// Close closes every service, and calls done when their peers have ended. The
// driver then closes the back end and calls Finish.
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
