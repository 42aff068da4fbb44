//go:build linux

package faults

import (
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestMain(m *testing.M) { multiproc.Main(m, 4) }

var (
	udp    = multiproc.Setup{Name: "udp", Backend: "udp", Lab: true}
	xdp    = multiproc.Setup{Name: "xdp", Backend: "xdp", Lab: true}
	auto   = multiproc.Setup{Name: "auto", Backend: "auto", Lab: true}
	secret = multiproc.Setup{Name: "secret", Backend: "auto", Lab: true, Secret: []byte("the fault tests' own secret")}
)

// withoutTCP keeps bulk in packets, which alone the faults of impair strike.
func withoutTCP(setup multiproc.Setup) multiproc.Setup {
	setup.Name, setup.Options = setup.Name+"-no-tcp", map[string]string{"tcp_listen": "off"}
	return setup
}

type side = multiproc.Side

const (
	kib = multiproc.KiB
	mib = multiproc.MiB
)

var pattern = multiproc.Pattern

// run runs the test on both links together, on each alone, and encrypted.
func run(t *testing.T, sc multiproc.Test) { runOn(t, sc, auto, udp, xdp, secret) }

// runOn is run for a test too costly to repeat where it would show nothing new.
func runOn(t *testing.T, sc multiproc.Test, setups ...multiproc.Setup) {
	if testing.Short() {
		setups = setups[:1]
	}
	multiproc.RunAll(t, setups, sc)
}

// impair applies the faults to a test, and fails it unless they happened.
func impair(f labtest.Faults) func(testing.TB, *lab.Network) {
	return func(t testing.TB, nw *lab.Network) { t.Cleanup(labtest.Impair(t, nw, f).Check) }
}

// pipeline keeps window operations in flight until next has none left to give,
// and hands each completion to done.
func pipeline(s *side, window int, next func(i int) (op fabric.Op, more bool), done func(fabric.Completion)) {
	q, ready := s.E.NewQueue(), make([]fabric.Completion, window)
	var batch []fabric.Op
	for posted, ended, more := 0, 0, true; ; {
		for batch = batch[:0]; more && posted-ended < window; {
			var op fabric.Op
			if op, more = next(posted); more {
				batch = append(batch, op)
				posted++
			}
		}
		if posted == ended {
			return
		}
		q.Post(batch...)
		n, err := q.Wait(s.Ctx, ready)
		s.Must(err)
		for _, c := range ready[:n] {
			done(c)
		}
		ended += n
	}
}

func dialMany(s *side, n int) []*fabric.Peer {
	const dialers = 50
	peers := make([]*fabric.Peer, n)
	s.Go(dialers, func(first int) {
		for i := first; i < n; i += dialers {
			peers[i] = s.Dial()
		}
	})
	return peers
}

// awaitLinks pings until both sides have their AF_XDP sockets, which they take
// in the background, if they are to have any.
func awaitLinks(s *side, p *fabric.Peer) {
	s.Eventually("AF_XDP carries both directions", func() bool {
		s.Ping(p)
		path := p.Path()
		return s.Backend == "udp" || path.Send == "xdp" && path.Receive == "xdp"
	})
}
