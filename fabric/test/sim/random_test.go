package sim

import (
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"runtime/debug"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

var (
	seedFlag = flag.Uint64("seed", 0, "replay this seed alone, and tell its randomRun")
	soakFlag = flag.Duration("soak", 0, "run fresh seeds for this long")
)

const peerTimeout = time.Second

// TestStories runs random applications through random faults, and checks every
// outcome against the promises.
func TestStories(t *testing.T) {
	switch {
	case *seedFlag != 0:
		tell(t, *seedFlag)
	case *soakFlag != 0:
		count := 0
		for start := time.Now(); time.Since(start) < *soakFlag && !t.Failed(); count++ {
			tell(t, rand.Uint64())
		}
		t.Logf("%d seeds", count)
	default:
		seeds := uint64(200)
		if testing.Short() {
			seeds = 8
		}
		happened := map[string]int{}
		for seed := uint64(1); seed <= seeds && !t.Failed(); seed++ {
			for what, n := range tell(t, seed).happened {
				happened[what] += n
			}
		}
		t.Log(happened)
		for _, what := range mustHappen {
			if happened[what] == 0 && !testing.Short() && !t.Failed() {
				t.Errorf("no randomRun had this: %s", what)
			}
		}
	}
}

// mustHappen keeps the stories from passing because nothing went on.
var mustHappen = []string{
	"send", "recv", "write", "write-notify", "read", "fetch-add", "flush", "cancelled", "in doubt", "bad key", "closed", "peer lost",
	"retransmit", "direct", "duplicate", "bad_checksum", "bad_tag", "after_pause", "unknown_session",
}

func TestASeedReplays(t *testing.T) {
	for seed := uint64(1); seed <= 4; seed++ {
		if first, second := tell(t, seed).digest, tell(t, seed).digest; first != second {
			t.Errorf("seed %d sent different packets the second time", seed)
		}
	}
}

// randomRun is one seed's run.
type randomRun struct {
	*World
	seed   uint64
	begun  mono.Time
	t      *testing.T
	secret []byte
	actors []*actor
	links  []*connection
	// pending counts the operations, dials and closes of live processes.
	pending  int
	watched  []watched
	happened map[string]int
	digest   uint32
}

// actor is a host and its present process.
type actor struct {
	*Process
	name    string
	backend string
	budget  int
	pending int
	// troubledUntil is until when a fault may keep the actor from its peers, and
	// pausedUntil the end of its last pause.
	troubledUntil, pausedUntil mono.Time
}

// lacksXDP is whether the actor must refuse new connections.
func (a *actor) lacksXDP() bool { return a.backend == "xdp" && !a.Host.XDP }

type failure string

func (s *randomRun) failf(format string, args ...any) { panic(failure(fmt.Sprintf(format, args...))) }

func (s *randomRun) logf(format string, args ...any) {
	if *seedFlag != 0 {
		s.t.Logf("%12v %s", s.Now().Sub(s.begun), fmt.Sprintf(format, args...))
	}
}

func tell(t *testing.T, seed uint64) (s *randomRun) {
	s = &randomRun{World: NewWorld(seed), seed: seed, t: t, happened: map[string]int{}}
	s.begun = s.Now()
	defer func() {
		if r := recover(); r != nil {
			if _, planned := r.(failure); !planned {
				r = fmt.Sprintf("%v\n%s", r, debug.Stack())
			}
			t.Errorf("at %v: %s\nreplay: go test ./fabric/test/sim -run Stories -v -seed %d", s.Now().Sub(s.begun), r, seed)
		}
	}()
	s.Tap = func(p *Packet) bool {
		s.digest = crc32.Update(s.digest, crc32.IEEETable, p.Data[:min(len(p.Data), 64)])
		return true
	}
	s.setUp()
	for range 1 + s.IntN(4) {
		s.playAct()
	}
	s.conclude()
	return s
}

func pick[T any](s *randomRun, among ...T) T { return among[s.IntN(len(among))] }

func (s *randomRun) setUp() {
	s.Weather = Weather{
		Loss:      pick(s, 0, 0, 0.01, 0.05, 0.15),
		Duplicate: pick(s, 0, 0, 0.02, 0.2),
		Corrupt:   pick(s, 0, 0, 0.02),
		Reorder:   pick(s, 0, 0, 0.05, 0.5),
		Echo:      pick(s, 0, 0, 0.02),
		Delay:     pick(s, 2*time.Microsecond, 50*time.Microsecond, 2*time.Millisecond),
		Jitter:    pick(s, 20*time.Microsecond, time.Millisecond),
		Rate:      pick[int](s, 0, 0, 125e6, 12e6),
		Queue:     pick(s, 16<<10, 256<<10),
	}
	if s.Chance(0.3) {
		s.secret = []byte("a secret")
	}
	s.logf("%+v, secret %q", s.Weather, s.secret)
	for i := range 2 + s.IntN(4) {
		host := s.NewHost()
		a := &actor{name: string(rune('A' + i)), backend: pick(s, "udp", "auto", "auto", "xdp"), budget: pick(s, engine.MinBudget, 0)}
		host.XDP, host.MaxPacket = a.backend != "udp", pick(s, 1472, 1472, 1252, 8972)
		host.Unclaimed, host.DropAnswers = pick(s, 0, 0, 0.5), s.Chance(0.1)
		s.actors = append(s.actors, s.start(a, host))
	}
}

func (s *randomRun) start(a *actor, host *Host) *actor {
	cfg := engine.Config{Listen: true, Budget: a.budget, MaxPeers: 32}
	cfg.Transport = transport.Config{Name: a.backend, Secret: s.secret, PeerTimeout: peerTimeout}
	var err error
	if a.Process, err = host.Start(cfg); err != nil {
		s.failf("%v", err)
	}
	a.Port.Full = pick(s, 0, 0, 0.02)
	a.Root().OnAdmit = func(p *engine.Peer) { s.admit(a, p) }
	a.Root().OnEnd = func(p *engine.Peer) { s.ended(p) }
	s.logf("%s starts: %s, packets up to %d, budget %d", a.name, a.backend, host.MaxPacket, a.budget)
	return a
}

// playAct connects some peers, and lets work and at most one fault overlap.
func (s *randomRun) playAct() {
	for range 1 + s.IntN(3) {
		s.connect(pick(s, s.actors...), pick(s, s.actors...))
	}
	s.Run(50*time.Millisecond, func() bool { return s.pending == 0 })
	span := pick(s, 100*time.Microsecond, 5*time.Millisecond, 100*time.Millisecond)
	for range 10 + s.IntN(60) {
		s.After(s.UpTo(span), s.work)
	}
	mendedAt := s.Now()
	s.After(s.UpTo(span), func() { mendedAt = s.Now().Add(s.strike(pick(s, s.actors...), pick(s, s.actors...))) })
	s.Run(span, nil)
	s.Run(max(mendedAt.Sub(s.Now()), 0)+peerTimeout/4, nil)
	s.drain()
}

// drain waits until all that was posted has ended, as it must.
func (s *randomRun) drain() {
	if !s.Run(20*peerTimeout, func() bool { return s.pending == 0 }) {
		for _, a := range s.actors {
			if op := a.Root().Activity().Oldest; op != nil {
				s.logf("%s: the oldest operation, of kind %d, waits for %s", a.name, op.Kind, op.Waiting())
			}
		}
		s.failf("%d operations hang", s.pending)
	}
	for _, a := range s.actors {
		// Each peer has a floor of a message each way beyond the budget.
		if used := a.Buffered() + a.Network().Info().Buffered; used > a.Config().Budget+len(s.links)*(192<<10) {
			s.failf("%s buffers %d bytes", a.name, used)
		}
	}
}

// strike starts a fault of a, or between a and b, and returns how long it lasts.
func (s *randomRun) strike(a, b *actor) time.Duration {
	host := a.Host
	// A short fault must cost no connection, and a long one may.
	length, long := s.UpTo(peerTimeout/2), s.Chance(0.4)
	if long {
		length = peerTimeout/2 + s.UpTo(2*peerTimeout)
	}
	during := func(what string, set func(bool)) {
		s.logf("%s for %v: %s (%s)", a.name, length, what, b.name)
		set(true)
		s.After(length, func() { set(false) })
	}
	trouble := func(may bool) {
		if may {
			a.troubledUntil = s.Now().Add(length + peerTimeout)
		}
	}
	switch s.IntN(12) {
	case 0:
		during("hears nothing from", func(on bool) { host.Deaf[b.Host] = on })
		trouble(long)
	case 1:
		during("is cut off from", func(on bool) { host.Deaf[b.Host], b.Host.Deaf[host] = on, on })
		trouble(long)
		s.expectEnds(a, b, length)
	case 2:
		during("pauses", func(bool) {})
		a.Pause(length)
		a.pausedUntil = s.Now().Add(length)
		trouble(long)
		s.expectEnds(a, nil, length)
	case 3:
		s.restart(a, pick(s, 0, length))
	case 4:
		during("loses what it sends by AF_XDP", func(on bool) { host.DropFrames = on })
		trouble(long && a.backend == "xdp")
	case 5:
		during("loses its batches", func(on bool) { host.DropBatches = on })
	case 6:
		during("has a firewall", func(on bool) { host.Firewall = on })
		trouble(long)
	case 7:
		size := pick(s, 600, 1232, 1400)
		during("meets a smaller MTU", func(on bool) { s.Weather.MaxPacket = map[bool]int{true: size}[on] })
	case 8:
		had := host.XDP
		during("has no agent", func(on bool) { host.XDP = had && !on })
		trouble(long && a.backend == "xdp")
	case 9:
		s.logf("%s gets a new port from its NAT", a.name)
		host.Addr = netip.AddrPortFrom(host.Addr.Addr(), host.Addr.Port()+1)
		// Nobody tells an endpoint's other half.
		for _, c := range s.links {
			c.excused = c.excused || c.ends[0].actor == a && c.ends[1].actor == a
		}
	default:
		return 0
	}
	return length
}

func (s *randomRun) restart(old *actor, after time.Duration) {
	s.logf("%s is killed", old.name)
	s.tally(old)
	old.Kill()
	old.troubledUntil = mono.Never
	s.pending -= old.pending
	s.expectEnds(old, nil, time.Hour)
	s.After(after, func() {
		for i, a := range s.actors {
			if a == old {
				s.actors[i] = s.start(&actor{name: a.name + "'", backend: a.backend, budget: a.budget}, a.Host)
			}
		}
	})
}

// conclude closes everything, and sees that all was delivered and nothing is left.
func (s *randomRun) conclude() {
	for _, c := range s.links {
		pick(s, c.ends[:]...).close()
	}
	s.drain()
	s.Run(2*peerTimeout+time.Second, nil)
	for _, c := range s.links {
		c.ends[0].audit()
		c.ends[1].audit()
	}
	for _, w := range s.watched {
		w.check(s)
	}
	for _, a := range s.actors {
		s.tally(a)
		if n := a.Buffered() + a.Network().Info().Buffered; n != 0 || a.Port.Routes() != 0 {
			s.failf("%s is left with %d bytes and %d routes", a.name, n, a.Port.Routes())
		}
	}
}

func (s *randomRun) tally(a *actor) {
	info := a.Network().Info()
	s.happened["direct"] += int(info.Direct)
	s.happened["retransmit"] += int(info.Retransmits)
	for reason, n := range info.Drops {
		s.happened[reason] += int(n)
	}
}

// begin counts something of a's that must end, and returns what to call when it has.
func (s *randomRun) begin(a *actor, what string) (end func()) {
	s.pending++
	a.pending++
	over := false
	return func() {
		if over {
			s.failf("%s of %s ended twice", what, a.name)
		}
		over = true
		s.pending--
		a.pending--
	}
}

func isAny(err error, kinds ...error) bool {
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}
