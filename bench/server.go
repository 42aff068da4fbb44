package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// DefaultMemory bounds what all of a server's clients together make it allocate.
const DefaultMemory = 1<<30 + 64<<20

// maxClients bounds the connections of a server.
const maxClients = 256

// Server answers any number of clients at once.
type Server struct {
	// Memory replaces DefaultMemory. Log, if not nil, is told as clients come and
	// go, from many goroutines. Set them before Serve.
	Memory int
	Log    func(line string)

	ep       *fabric.Endpoint
	baseline *tcpListener
	noTCP    error
	reserved atomic.Int64
}

// Listen opens a server's endpoint, and its port for the TCP baseline.
func Listen(cfg fabric.Config) (*Server, error) {
	cfg.MaxPeers = maxClients
	cfg.Admit = func(p *fabric.Peer) ([]byte, error) {
		if string(p.Hello()) != Greeting {
			return nil, fmt.Errorf("this server speaks %q; connect with the same version of 'xfab bench HOST'", Greeting)
		}
		return []byte(Greeting), nil
	}
	ep, noTCP, err := openBoth(cfg)
	if err != nil {
		return nil, err
	}
	baseline, err := listenTCP(cfg.Listen, ep.Addr())
	if err != nil {
		return nil, errors.Join(err, ep.Close())
	}
	return &Server{Memory: DefaultMemory, ep: ep, baseline: baseline, noTCP: noTCP}, nil
}

// openBoth has auto take sessions by TCP too, at the same number, unless the user has
// said otherwise. If that port cannot be had, it does without, and noTCP says why.
func openBoth(cfg fabric.Config) (ep *fabric.Endpoint, noTCP, err error) {
	const option = "tcp_listen"
	if cmp.Or(cfg.Backend, "auto") == "auto" && cfg.Options[option] == "" && os.Getenv("XFAB_TCP_LISTEN") == "" {
		both := cfg
		both.Options = map[string]string{}
		maps.Copy(both.Options, cfg.Options)
		both.Options[option] = "on"
		if ep, noTCP = fabric.Open(both); noTCP == nil {
			return ep, nil, nil
		}
	}
	ep, err = fabric.Open(cfg)
	return ep, noTCP, err
}

// Addr is the address for clients to dial.
func (s *Server) Addr() string { return s.ep.Addr() }

// Serve serves until ctx ends, and then closes the server.
func (s *Server) Serve(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer func() {
		cancel()
		s.baseline.close()
		wg.Wait()
		_ = s.ep.Close() // what a client missed no longer matters
	}()
	if s.noTCP != nil {
		s.logf("clients need UDP to connect: %v", s.noTCP)
	}
	wg.Go(func() { s.baseline.serve(ctx) })
	for {
		peer, err := s.ep.Accept(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		wg.Go(func() {
			s.logf("%s connected by %s", peer, peer.Path().Send)
			err := s.serveClient(ctx, peer)
			_ = peer.Close() // as above
			if errors.Is(err, fabric.ErrPeerClosed) {
				s.logf("%s left", peer)
			} else if ctx.Err() == nil {
				s.logf("%s dropped: %v", peer, err)
			}
		})
	}
}

func (s *Server) logf(format string, args ...any) {
	if s.Log != nil {
		s.Log(fmt.Sprintf(format, args...))
	}
}

// serveClient answers one client until something fails.
func (s *Server) serveClient(ctx context.Context, peer *fabric.Peer) error {
	t := &serverTest{Server: s, peer: peer}
	defer t.release()
	for {
		var req request
		if err := receiveJSON(ctx, s.ep, peer, &req); err != nil {
			return err
		}
		var r reply
		var refusal, err error
		switch {
		case req.Verb == prepare:
			t.release()
			if r, refusal = t.prepare(req.Spec, req.Seed); refusal != nil {
				t.release()
			}
		case req.Verb == runPass && t.flows != nil:
			if r.Usage, err = t.pass(ctx); err != nil {
				return err
			}
			for _, l := range t.flows {
				refusal = cmp.Or(refusal, l.verdict())
			}
		case req.Verb == release:
			t.release()
		default:
			return errOutOfStep
		}
		if refusal != nil {
			s.logf("%s: %v", peer, refusal)
			r.Error = refusal.Error()
		}
		if err := sendJSON(ctx, peer, r); err != nil {
			return err
		}
	}
}

// serverTest is what the server holds for a client's present Spec.
type serverTest struct {
	*Server
	peer   *fabric.Peer
	held   int64
	flows  []answerer
	region *rma.Region
	tokens *tcpToken
}

func (t *serverTest) prepare(spec Spec, seed uint64) (r reply, err error) {
	if err := spec.check(); err != nil {
		return r, err
	}
	if err := t.reserve(spec.serverBytes()); err != nil {
		return r, err
	}
	switch {
	case spec.TCP:
		t.tokens = t.baseline.issue(spec.Parallel)
		r.Port, r.Token = t.baseline.port(), t.tokens.text
	case spec.Op != Send:
		if t.region, err = t.openRegion(spec); err != nil {
			return r, err
		}
		r.Key = t.region.Key()
	}
	for i := range spec.Parallel {
		t.flows = append(t.flows, t.newAnswerer(newFlow(t.ep, t.peer, spec, seed, i), i))
	}
	return r, nil
}

func (t *serverTest) reserve(need int64) error {
	const remedy = "use a smaller --size, --window or --parallel, or raise the server's --memory"
	mib := func(n int64) int64 { return (n + 1<<20 - 1) >> 20 }
	for limit := int64(t.Memory); ; {
		others := t.reserved.Load()
		switch {
		case need > limit:
			return fmt.Errorf("the test needs %d MiB and the limit is %s; %s", mib(need), FormatSize(t.Memory), remedy)
		case others+need > limit:
			return fmt.Errorf("the test needs %d MiB and other clients hold %d MiB of %s; try again, %s",
				mib(need), mib(others), FormatSize(t.Memory), remedy)
		case t.reserved.CompareAndSwap(others, others+need):
			t.held = need
			return nil
		}
	}
}

func (t *serverTest) openRegion(spec Spec) (*rma.Region, error) {
	size := spec.Parallel * spec.flowBytes()
	right := map[Op]rma.Access{Write: rma.Write, Read: rma.Read, Atomic: rma.Atomic, Swap: rma.Atomic}[spec.Op]
	if spec.Register {
		return t.ep.Register(make([]byte, size), right)
	}
	return t.ep.Alloc(size, right)
}

func (t *serverTest) newAnswerer(l flow, index int) answerer {
	size := l.spec.flowBytes()
	switch {
	case l.spec.TCP:
		return newTCPAnswerer(l, t.tokens.conns[index])
	case l.spec.Op == Send && l.spec.streams():
		return newSink(l)
	case l.spec.Op == Send:
		return newEchoer(l)
	}
	memory := t.region.Bytes()[index*size:][:size]
	switch {
	case l.spec.Op == Read && l.spec.Verify:
		l.data.fill(memory, 0)
	case !l.spec.Op.onWord():
		touch(memory)
	}
	return &target{flow: l, memory: memory}
}

func (t *serverTest) pass(ctx context.Context) (usage, error) {
	var conns []*net.TCPConn
	for _, l := range t.flows {
		if l, ok := l.(*tcpAnswerer); ok {
			if err := l.start(ctx); err != nil {
				return usage{}, err
			}
			conns = append(conns, l.conn)
		}
	}
	return meter(func() uint64 { return retransmits(t.peer, conns) }, func() error {
		if err := t.peer.Send(ctx, passTag, nil); err != nil {
			return err
		}
		return eachFlow(ctx, len(t.flows), func(ctx context.Context, i int) error {
			if err := t.flows[i].answer(ctx); err != nil {
				return err
			}
			return t.peer.Send(ctx, flowTag+uint64(i), nil)
		})
	})
}

func (t *serverTest) release() {
	for _, l := range t.flows {
		l.close()
	}
	_ = t.region.Close() // never fails
	t.baseline.revoke(t.tokens)
	held := t.held
	*t = serverTest{Server: t.Server, peer: t.peer}
	if held > 32<<20 {
		// Left to the collector, the garbage could double the server's size.
		debug.FreeOSMemory()
	}
	t.reserved.Add(-held)
}
