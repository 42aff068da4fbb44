package fabric

import (
	"net/netip"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/test/memnet"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/rma"
)

// echoDevice costs next to nothing but a reading of the clock, so that what is
// measured over it is the endpoint's own work. It has one connection, whose
// messages come back at the next Poll and whose accesses complete there.
type echoDevice struct {
	transport.Transport // for sleeping and memory
	conn                echoConn
	latency             int // idle Polls after each packet
	packets             int // calls of Flush that had something to send
}

type echoConn struct {
	events        transport.Events
	dialed, ended bool
	unsent        bool
	delay         int
	bytes         []byte
	ends          []int // of the messages in bytes
	accesses      []*transport.RMA
}

func init() {
	transport.Register("echo", func(cfg transport.Config) (transport.Transport, error) {
		device, err := new(memnet.Network).Open(cfg)
		return &echoDevice{Transport: device}, err
	})
}

func (d *echoDevice) Dial(_ netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	d.conn = echoConn{events: ev, dialed: true}
	return &d.conn, nil
}

func (d *echoDevice) Flush() {
	if d.conn.unsent {
		d.conn.unsent = false
		d.packets++
		d.conn.delay = d.latency
	}
}

func (d *echoDevice) Arm() mono.Time { return d.Due() }

func (d *echoDevice) Due() mono.Time {
	if c := &d.conn; c.dialed || c.ended || len(c.ends)+len(c.accesses) > 0 {
		return 0
	}
	return mono.Never
}

func (d *echoDevice) Poll() (bool, mono.Time) {
	c, busy := &d.conn, d.Due() == 0
	if c.delay > 0 {
		c.delay--
		return false, mono.Now()
	}
	if c.dialed {
		c.dialed = false
		c.events.Connected()
	}
	for i, start := 0, 0; i < len(c.ends); i, start = i+1, c.ends[i] {
		c.events.Received(c.bytes[start:c.ends[i]])
	}
	c.bytes, c.ends = c.bytes[:0], c.ends[:0]
	for i := 0; i < len(c.accesses); i++ { //nolint:intrange // an event may add to it
		c.events.Completed(c.accesses[i])
	}
	c.accesses = c.accesses[:0]
	if c.ended {
		c.ended = false
		c.events.Ended(nil)
	}
	return busy, mono.Now()
}

func (c *echoConn) Send(head, body []byte) bool {
	if head[0] == 1 {
		head = []byte{2, 0, 0, 0} // A hello becomes a welcome.
	}
	c.bytes = append(append(c.bytes, head...), body...)
	c.ends, c.unsent = append(c.ends, len(c.bytes)), true
	return true
}

func (c *echoConn) Post(op *transport.RMA) bool {
	c.accesses, c.unsent = append(c.accesses, op), true
	return true
}

func (c *echoConn) Cancel(*transport.RMA)    {}
func (c *echoConn) Close()                   { c.ended = true }
func (c *echoConn) Admit()                   {}
func (c *echoConn) Abort()                   { c.ended = true }
func (c *echoConn) Info() transport.ConnInfo { return transport.ConnInfo{} }

// workload is a step to repeat, and the number of operations in it.
type workload struct {
	name string
	ops  int
	step func() error
}

func workloads(t testing.TB) []workload {
	e := open(t, Config{Backend: "echo"})
	ctx := testContext(t)
	p, err := e.Connect(ctx, "127.0.0.1", nil)
	must(t, err)
	region, err := e.Alloc(64, rma.Read|rma.Write|rma.Atomic)
	must(t, err)
	key, buf, long := region.Key(), make([]byte, 64), make([]byte, 32<<10)

	q, done := e.NewQueue(), make([]Completion, 128)
	batch := func(ops ...Op) func() error {
		return func() error {
			q.Post(ops...)
			for left := len(ops); left > 0; {
				n, err := q.Wait(ctx, done)
				if err != nil || done[0].Err != nil {
					return firstError(err, done[0].Err)
				}
				left -= n
			}
			return nil
		}
	}
	send, recv := Op{Kind: OpSend, Peer: p, Buf: buf}, Op{Kind: OpRecv, Buf: buf}
	receive := func() error {
		_, err := e.Recv(ctx, Match{From: p, Tag: 1}, buf)
		return err
	}
	return []workload{
		{"send+recv", 2, func() error { return firstError(p.Send(ctx, 1, buf), receive()) }},
		{"send+flush+recv", 3, func() error { return firstError(p.Send(ctx, 1, buf), p.Flush(ctx), receive()) }},
		{"write", 1, func() error { return p.Write(ctx, key, 0, buf) }},
		{"write-notify+recv", 2, func() error { return firstError(p.WriteNotify(ctx, key, 0, buf, 1, nil), receive()) }},
		{"fetch-add", 1, func() error {
			_, err := p.FetchAdd(ctx, key, 0, 1)
			return err
		}},
		{"queue/send+recv", 128, batch(slices.Concat(slices.Repeat([]Op{recv}, 64), slices.Repeat([]Op{send}, 64))...)},
		{"queue/write", 64, batch(slices.Repeat([]Op{{Kind: OpWrite, Peer: p, Key: key, Buf: buf}}, 64)...)},
		{"queue/long", 2, batch(Op{Kind: OpRecv, Buf: long}, Op{Kind: OpSend, Peer: p, Buf: long})},
		{"queue/empty-poll", 1, func() error {
			_, err := q.Poll(done)
			return err
		}},
	}
}

func firstError(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

func BenchmarkOverhead(b *testing.B) {
	for _, w := range workloads(b) {
		b.Run(w.name, func(b *testing.B) {
			for b.Loop() {
				if err := w.step(); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*w.ops), "ns/op")
		})
	}
}

func TestOperationsDoNotAllocate(t *testing.T) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes pools drop their items")
	}
	for _, w := range workloads(t) {
		if n := testing.AllocsPerRun(500, func() { must(t, w.step()) }); n != 0 {
			t.Errorf("%s allocates %v times", w.name, n)
		}
	}
}

// On one processor the count does not depend on how the machine schedules threads.
func TestConcurrentCallsSharePacketsAndTakeTurns(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const goroutines, warm, calls = 64, 20, 10_000
	e, ctx := open(t, Config{Backend: "echo"}), testContext(t)
	p, err := e.Connect(ctx, "127.0.0.1", nil)
	must(t, err)
	e.driver.lock()
	e.driver.network.(*echoDevice).latency = 3
	e.driver.unlock()
	packets := func() int {
		e.driver.lock()
		defer e.driver.unlock()
		return e.driver.network.(*echoDevice).packets
	}
	var started, total, before atomic.Int64
	var counts [goroutines]int
	var wg sync.WaitGroup
	for i := range goroutines {
		wg.Go(func() {
			for n := 0; total.Load() < calls; n++ {
				err := p.Send(ctx, uint64(i), nil)
				if err == nil {
					_, err = e.Recv(ctx, Match{Tag: uint64(i)}, nil)
				}
				if err != nil {
					t.Error(err)
					return
				}
				if n == warm && started.Add(1) == goroutines {
					before.Store(int64(packets()))
				}
				if started.Load() == goroutines {
					total.Add(1)
					counts[i]++
				}
			}
		})
	}
	wg.Wait()
	sent, least := packets()-int(before.Load()), slices.Min(counts[:])
	t.Logf("%d calls in %d packets; the slowest goroutine made %d", calls, sent, least)
	if sent > calls/8 || least < calls/goroutines/4 {
		t.Fail()
	}
}
