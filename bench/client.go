package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/mono"
)

// Client runs tests against one server, one at a time.
type Client struct {
	// TCPHost is where the baseline connects. The default is the server's address.
	TCPHost string

	ep   *fabric.Endpoint
	peer *fabric.Peer
}

// Dial connects ep to the server at addr.
func Dial(ctx context.Context, ep *fabric.Endpoint, addr string) (*Client, error) {
	peer, err := ep.Connect(ctx, addr, []byte(Greeting))
	if err != nil {
		return nil, err
	}
	if string(peer.Hello()) != Greeting {
		_ = peer.Close() // nothing was sent
		return nil, fmt.Errorf("%s is an xfab endpoint but not a benchmark server; run 'xfab bench' there", addr)
	}
	host, _, _ := net.SplitHostPort(peer.Addr())
	return &Client{TCPHost: host, ep: ep, peer: peer}, nil
}

// Path says what carries the connection.
func (c *Client) Path() fabric.Path { return c.peer.Path() }

// Close ends the connection.
func (c *Client) Close() error { return c.peer.Close() }

// A driver makes the traffic of one flow.
type driver interface {
	// once does one blocking operation. A verified one is framed by stage and
	// inspect, which are not timed.
	once(ctx context.Context) error
	stage()
	inspect(ctx context.Context) error
	// stream keeps a window of operations in flight, and returns how many it did.
	stream(ctx context.Context, until limit) (int64, error)
	// finish ends a pass, once the server has all of it.
	finish(ctx context.Context) error
	close()
}

// A limit ends a flow's pass: after count operations, or if that is negative
// at the deadline, though never before the first.
type limit struct {
	count    int64
	deadline mono.Time
}

// allow returns how many of want operations may follow those already started.
func (l limit) allow(started int64, want int, now mono.Time) int {
	switch {
	case l.count >= 0:
		return int(min(int64(want), l.count-started))
	case started > 0 && now >= l.deadline:
		return 0
	}
	return want
}

// Run measures spec. If the server refuses it the Client stays usable; after
// any other failure it is closed.
func (c *Client) Run(ctx context.Context, spec Spec) (Result, error) {
	spec = spec.withDefaults()
	if err := spec.check(); err != nil {
		return Result{}, err
	}
	t := &clientTest{Client: c, spec: spec, seed: rand.Uint64()}
	ready, err := c.call(ctx, request{Verb: prepare, Spec: spec, Seed: t.seed})
	if err != nil {
		return Result{}, fmt.Errorf("%v: %w", spec, err)
	}
	result, err := t.run(ctx, ready)
	if err != nil {
		_ = c.Close() // the first error says more
		return Result{}, fmt.Errorf("%v: %w", spec, cmp.Or(ctx.Err(), err))
	}
	return result, nil
}

func (c *Client) call(ctx context.Context, req request) (reply, error) {
	if err := sendJSON(ctx, c.peer, req); err != nil {
		return reply{}, err
	}
	return c.awaitReply(ctx)
}

func (c *Client) awaitReply(ctx context.Context) (r reply, err error) {
	if err = receiveJSON(ctx, c.ep, c.peer, &r); err == nil && r.Error != "" {
		err = errors.New("the server says: " + r.Error)
	}
	return r, err
}

// clientTest is the client's side of one Spec.
type clientTest struct {
	*Client
	spec    Spec
	seed    uint64
	drivers []driver
	conns   []*net.TCPConn
	timings []Timings
}

// pass is the outcome of one run of all flows.
type pass struct {
	ops            int64
	elapsed        time.Duration
	client, server usage
}

func (t *clientTest) run(ctx context.Context, ready reply) (Result, error) {
	defer func() {
		for _, d := range t.drivers {
			d.close()
		}
	}()
	if err := t.openFlows(ctx, ready); err != nil {
		return Result{}, err
	}
	const longestWarmUp = 200 * time.Millisecond
	warmUp := min(t.spec.Duration/8, longestWarmUp)
	if _, err := t.pass(ctx, (t.spec.Count+7)/8, warmUp); err != nil {
		return Result{}, err
	}
	before := t.peer.Stats().Traffic
	p, err := t.pass(ctx, t.spec.Count, t.spec.Duration)
	if err != nil {
		return Result{}, err
	}
	result := t.result(p, before, t.peer.Stats().Traffic)
	_, err = t.call(ctx, request{Verb: release})
	return result, err
}

func (t *clientTest) openFlows(ctx context.Context, ready reply) error {
	for i := range t.spec.Parallel {
		l := newFlow(t.ep, t.peer, t.spec, t.seed, i)
		if t.spec.TCP {
			conn, err := dialTCP(ctx, t.TCPHost, ready, i)
			if err != nil {
				return err
			}
			t.conns = append(t.conns, conn)
			t.drivers = append(t.drivers, newTCPDriver(ctx, l, conn))
		} else {
			t.drivers = append(t.drivers, newFabricDriver(l, ready.Key, i))
		}
		if t.spec.Test == Latency {
			t.timings = append(t.timings, NewTimings())
		}
	}
	return nil
}

func (t *clientTest) pass(ctx context.Context, count int64, duration time.Duration) (p pass, err error) {
	for _, timings := range t.timings {
		timings.h.Reset()
	}
	if err := sendJSON(ctx, t.peer, request{Verb: runPass}); err != nil {
		return p, err
	}
	if _, err := t.ep.Recv(ctx, fabric.Match{From: t.peer, Tag: passTag}, nil); err != nil {
		return p, err
	}

	flows := int64(len(t.drivers))
	done := make([]int64, flows)
	p.client, err = meter(func() uint64 { return retransmits(t.peer, t.conns) }, func() error {
		start := mono.Now()
		defer func() { p.elapsed = mono.Now().Sub(start) }()
		return eachFlow(ctx, len(t.drivers), func(ctx context.Context, i int) (err error) {
			until := limit{count: -1, deadline: start.Add(duration)}
			if count > 0 {
				until.count = (count + int64(i)) / flows
			}
			if done[i], err = t.drive(ctx, i, until); err != nil {
				return err
			}
			return t.drivers[i].finish(ctx)
		})
	})
	if err != nil {
		return p, err
	}
	for _, n := range done {
		p.ops += n
	}
	r, err := t.awaitReply(ctx)
	p.server = r.Usage
	return p, err
}

func (t *clientTest) drive(ctx context.Context, flow int, until limit) (int64, error) {
	switch t.spec.Test {
	case Latency:
		return timeEach(ctx, t.drivers[flow], t.spec.Verify, until, t.timings[flow])
	case Idle:
		select {
		case <-time.After(until.deadline.Sub(mono.Now())):
		case <-ctx.Done():
		}
		return 0, ctx.Err()
	default:
		return t.drivers[flow].stream(ctx, until)
	}
}

// timeEach reads the clock once an operation: one's end is the next one's start.
func timeEach(ctx context.Context, d driver, verify bool, until limit, timings Timings) (done int64, err error) {
	for start := mono.Now(); until.allow(done, 1, start) > 0; done++ {
		if verify {
			d.stage()
			start = mono.Now()
		}
		if err := d.once(ctx); err != nil {
			return done, err
		}
		end := mono.Now()
		timings.Add(end.Sub(start))
		start = end
		if verify {
			if err := d.inspect(ctx); err != nil {
				return done, err
			}
		}
	}
	return done, nil
}

func (t *clientTest) result(p pass, before, after fabric.Traffic) Result {
	s := t.spec
	r := Result{
		Op: s.Op, Test: s.Test, Size: s.Size, Window: s.Window, Parallel: s.Parallel, Pieces: s.Pieces, Verified: s.Verify,
		Retransmits: p.client.Retransmits + p.server.Retransmits,
		AllocsPerOp: round(float64(p.client.Allocs+p.server.Allocs) / float64(max(p.ops, 1))),
		ClientCPU:   round(p.client.cpuPercent()),
		ServerCPU:   round(p.server.cpuPercent()),
	}
	r.SetRate(p.ops, p.elapsed)
	if s.Test == Latency {
		for _, more := range t.timings[1:] {
			t.timings[0].h.Merge(more.h)
		}
		legs := 1
		if s.Op == Send {
			legs = 2
		}
		r.SetLatency(t.timings[0], legs)
	}
	if s.TCP {
		r.Backend, r.Path, r.PathDetail = "tcp", "tcp", "kernel TCP, "+congestionControl(t.conns[0])
		return r
	}
	path := t.peer.Path()
	if s.Size <= t.ep.Limits().MaxEager {
		path.Bulk = "" // which has played no part
	}
	r.Backend, r.PathDetail = t.ep.Stats().Backend, path.String()
	r.PacketsXDP = after.SentXDP + after.ReceivedXDP - before.SentXDP - before.ReceivedXDP
	r.PacketsKernel = after.SentKernel + after.ReceivedKernel - before.SentKernel - before.ReceivedKernel
	r.Direct = after.Direct - before.Direct
	r.ChunksTCP = after.SentTCP + after.ReceivedTCP - before.SentTCP - before.ReceivedTCP
	// Every operation that goes by TCP has at least one chunk.
	if path.Send == "tcp" || r.ChunksTCP > 0 && r.ChunksTCP >= uint64(p.ops) {
		r.Path = "tcp"
		return r
	}
	if r.Path = path.Send; r.Path != "shm" {
		r.Path = cmp.Or(carrier(r.PacketsXDP, r.PacketsKernel), r.Path)
	}
	// The ring only receives, so the direction out tells nothing.
	if r.PacketsRing = after.ReceivedRing - before.ReceivedRing; r.PacketsRing > after.ReceivedKernel-before.ReceivedKernel+after.ReceivedXDP-before.ReceivedXDP {
		r.Path = "ring"
	}
	return r
}

// carrier names the links that carried more than the odd keepalive.
func carrier(xdp, kernel uint64) string {
	const negligible = 50
	switch {
	case xdp+kernel == 0:
		return ""
	case kernel*negligible < xdp:
		return "xdp"
	case xdp*negligible < kernel:
		return "udp"
	}
	return "xdp+udp"
}

// retransmits counts those of the TCP connections if there are any, or else of the peer.
func retransmits(peer *fabric.Peer, conns []*net.TCPConn) (n uint64) {
	if len(conns) == 0 {
		return peer.Stats().Retransmits
	}
	for _, conn := range conns {
		n += tcpRetransmits(conn)
	}
	return n
}
