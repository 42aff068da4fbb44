package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

const testTimeout = time.Minute

var loopback = fabric.Config{Backend: "udp", Spin: -1, PeerTimeout: testTimeout}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	return ctx
}

func serve(t *testing.T, memory int) *Server {
	cfg := loopback
	cfg.Listen = "127.0.0.1:0"
	s, err := Listen(cfg)
	labtest.Must(t, err)
	s.Memory = memory
	ended := make(chan error)
	go func() { ended <- s.Serve(t.Context()) }()
	t.Cleanup(func() {
		if err := <-ended; err != nil || s.reserved.Load() != 0 {
			t.Errorf("the server ended with %v, holding %d bytes", err, s.reserved.Load())
		}
	})
	return s
}

func open(t *testing.T, cfg fabric.Config) *fabric.Endpoint {
	ep, err := fabric.Open(cfg)
	labtest.Must(t, err)
	t.Cleanup(func() { _ = ep.Close() })
	return ep
}

func dial(t *testing.T, addr string) *Client {
	c, err := Dial(testContext(t), open(t, loopback), addr)
	labtest.Must(t, err)
	return c
}

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v; want an error with %q", err, words)
	}
}

func TestEveryKindOfSpecRuns(t *testing.T) {
	c := dial(t, serve(t, DefaultMemory).Addr())
	const count = 11
	for _, base := range []Spec{{}, {Verify: true}, {Verify: true, Parallel: 3, Register: true}, {Pieces: 2}, {Pieces: 7, Verify: true, Parallel: 2}, {TCP: true}, {TCP: true, Verify: true, Parallel: 3}} {
		base.Count, base.Window = count, 3
		for _, spec := range Plan(base, []Test{Latency, Rate}, Ops, []int{1, 70_001}) {
			r, err := c.Run(testContext(t), spec)
			labtest.Must(t, err)
			path := map[bool]string{false: "udp", true: "tcp"}[spec.TCP]
			if r.Ops != count || r.OpsPerS <= 0 || r.Verified != spec.Verify || r.Path != path || r.Backend != path ||
				(r.P50 > 0) != (spec.Test == Latency) || (r.PacketsKernel == 0) != spec.TCP || r.Pieces != spec.Pieces {
				t.Errorf("%+v gave %+v", spec, r)
			}
		}
	}
}

func TestPiecesCoverTheBufferOutOfOrder(t *testing.T) {
	for _, pieces := range []int{2, 7, 100} {
		l := newFlow(nil, nil, Spec{Size: 100, Pieces: pieces}, 0, 0)
		op, buf := fabric.Op{Offset: 1000}, make([]byte, 100)
		l.setBuffer(&op, buf)
		for _, p := range op.Pieces {
			for i := range p.Buf {
				p.Buf[i] += byte(p.Offset-op.Offset) + byte(i) + 1
			}
		}
		for i, b := range buf {
			if int(b) != i+1 {
				t.Fatalf("%d pieces put %d at byte %d", pieces, b-1, i)
			}
		}
		if len(op.Pieces) != pieces || slices.IsSortedFunc(op.Pieces, func(a, b fabric.Piece) int { return int(a.Offset - b.Offset) }) {
			t.Errorf("want %d pieces out of order; got %v", pieces, op.Pieces)
		}
	}
}

func TestServerDoesWithoutATakenTCPPort(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	defer taken.Close()
	ep, noTCP, err := openBoth(fabric.Config{Listen: taken.Addr().String()})
	labtest.Must(t, err)
	defer ep.Close()
	if noTCP == nil {
		t.Error("it does not say that it lacks TCP")
	}
}

func TestRatesCountWhatTheServerReceived(t *testing.T) {
	s := serve(t, DefaultMemory)
	c := dial(t, s.Addr())
	spec := Spec{Op: Send, Test: Rate, Duration: 20 * time.Millisecond}.withDefaults()
	test := &clientTest{Client: c, spec: spec}
	ready, err := c.call(testContext(t), request{Verb: prepare, Spec: spec})
	labtest.Must(t, errors.Join(err, test.openFlows(testContext(t), ready)))
	before := s.ep.Stats().MessagesReceived
	p, err := test.pass(testContext(t), 0, spec.Duration)
	labtest.Must(t, err)
	const control = 2 // the pass's start and end
	if got := s.ep.Stats().MessagesReceived - before - control; got != uint64(p.ops) || p.elapsed < spec.Duration {
		t.Errorf("the client counts %d messages in %v, and the server %d", p.ops, p.elapsed, got)
	}
}

// The two sides are given different patterns, or an atomic slips in between.
func TestVerificationCanFail(t *testing.T) {
	s := serve(t, DefaultMemory)
	specs := Plan(Spec{Verify: true, Count: 8}, []Test{Latency, Rate}, Ops, nil)
	specs = append(specs, Plan(Spec{Verify: true, Count: 8, TCP: true}, []Test{Rate}, []Op{Send, Read}, nil)...)
	for _, spec := range specs {
		if spec.Op == Send && spec.Test == Latency {
			continue // the server does not look: see TestWrongEchoIsNoticed
		}
		c, ctx := dial(t, s.Addr()), testContext(t)
		ready, err := c.call(ctx, request{Verb: prepare, Spec: spec, Seed: 1})
		if err == nil && spec.Op.onWord() {
			_, err = c.peer.FetchAdd(ctx, ready.Key, 0, 1)
		}
		labtest.Must(t, err)
		_, err = (&clientTest{Client: c, spec: spec, seed: 2}).run(ctx, ready)
		if err == nil || !spec.TCP && !strings.Contains(err.Error(), errMismatch.Error()) {
			t.Errorf("%v: got %v; want a failed verification", spec, err)
		}
	}
}

func TestWrongEchoIsNoticed(t *testing.T) {
	ep, ctx := open(t, loopback), testContext(t)
	spec := Spec{Op: Send, Test: Latency, Verify: true}.withDefaults()
	d := newFabricDriver(newFlow(ep, ep.Self(), spec, 1, 0), reply{}.Key, 0)
	labtest.Must(t, ep.Self().Send(ctx, d.tag, make([]byte, spec.Size))) // it comes before the true echo
	if _, err := timeEach(ctx, d, true, limit{count: 1}, NewTimings()); !errors.Is(err, errMismatch) {
		t.Errorf("got %v; want a failed verification", err)
	}
}

func TestMeasuringAllocatesNothingPerOperation(t *testing.T) {
	timings, d := NewTimings(), idleDriver{}
	if n := testing.AllocsPerRun(10, func() { _, _ = timeEach(t.Context(), d, true, limit{count: 1000}, timings) }); n > 1 {
		t.Errorf("timing 1,000 operations took %v allocations", n)
	}
}

type idleDriver struct{ driver }

func (idleDriver) once(context.Context) error    { return nil }
func (idleDriver) stage()                        {}
func (idleDriver) inspect(context.Context) error { return nil }

func TestClientsShareOneMemoryLimit(t *testing.T) {
	s, ctx := serve(t, 8<<20), testContext(t)
	first, second := dial(t, s.Addr()), dial(t, s.Addr())
	spec := Spec{Op: Write, Test: Latency, Size: 5 << 20, Count: 1}.withDefaults()
	_, err := second.Run(ctx, Spec{Op: Write, Test: Bandwidth, Size: MaxSize, Window: MaxWindow, Parallel: MaxParallel, Verify: true})
	wantError(t, err, "the limit is 8 MiB")

	_, err = first.call(ctx, request{Verb: prepare, Spec: spec})
	labtest.Must(t, err)
	_, err = second.Run(ctx, spec)
	wantError(t, err, "other clients hold 6 MiB of 8 MiB")

	labtest.Must(t, first.Close()) // without releasing
	for s.reserved.Load() != 0 && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	_, err = second.Run(ctx, spec)
	labtest.Must(t, err)
}

func TestServerOutlivesBadRequests(t *testing.T) {
	s, ctx := serve(t, DefaultMemory), testContext(t)
	c := dial(t, s.Addr())
	for _, spec := range []Spec{
		{},
		{Op: Write, Test: Rate, Size: -1, Window: 1, Parallel: 1},
		{Op: Atomic, Test: Rate, Size: 1, Window: 1, Parallel: 1},
		{Op: Send, Test: Rate, Size: 1, Window: 1 << 30, Parallel: 1},
		{Op: Send, Test: Rate, Size: 1, Window: 1, Parallel: -1},
		{Op: Send, Test: Rate, Size: 1, Window: 1, Parallel: 1, Pieces: 2},
		{Op: Send, Test: Rate, Size: 1, Window: 1, Parallel: 1, Pieces: -1},
		{Op: Send, Test: Rate, Size: 1 << 20, Window: MaxWindow, Parallel: 1, Pieces: MaxPieces},
	} {
		_, err := c.call(ctx, request{Verb: prepare, Spec: spec})
		wantError(t, err, "the server says")
	}
	for _, text := range []string{"", "not JSON", `{"verb":"pass"}`, `{"verb":"dance"}`, strings.Repeat(" ", maxControl+1)} {
		bad := dial(t, s.Addr())
		labtest.Must(t, bad.peer.Send(ctx, controlTag, []byte(text)))
		if _, err := bad.awaitReply(ctx); !errors.Is(err, fabric.ErrPeerClosed) {
			t.Errorf("%.20q: got %v; want to be dropped", text, err)
		}
	}
	_, err := c.Run(ctx, Spec{Op: Send, Test: Latency, Count: 1})
	labtest.Must(t, err)
}

func TestBaselineNeedsAToken(t *testing.T) {
	s := serve(t, DefaultMemory)
	conn, err := dialTCP(testContext(t), "127.0.0.1", reply{Port: s.baseline.port(), Token: strings.Repeat("A", tokenSize)}, 0)
	labtest.Must(t, err)
	defer conn.Close()
	labtest.Must(t, conn.SetDeadline(time.Now().Add(testTimeout)))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("got %v; want the connection closed", err)
	}
}

func TestBaselineTakesAnotherPortIfItMust(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	defer taken.Close()
	before := fmt.Sprint("127.0.0.1:", taken.Addr().(*net.TCPAddr).Port-1)
	l, err := listenTCP(before, before)
	labtest.Must(t, err)
	defer l.close()
	if got := l.listener.Addr().(*net.TCPAddr); !got.IP.IsLoopback() || got.String() == taken.Addr().String() {
		t.Errorf("it listens at %v, beside %v", got, taken.Addr())
	}
}

func TestStrangersAreToldApart(t *testing.T) {
	cfg := loopback
	cfg.Listen = "127.0.0.1:0"
	other := open(t, cfg)
	_, err := Dial(testContext(t), open(t, loopback), other.Addr())
	wantError(t, err, "not a benchmark server")
	_, err = other.Connect(testContext(t), serve(t, DefaultMemory).Addr(), []byte("xfab bench 0"))
	wantError(t, err, "same version")
}
