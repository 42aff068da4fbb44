package fabric

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/rma"
)

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for ctx := testContext(t); !holds(); time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("it never came about that %s", what)
		}
	}
}

// Every way of waiting at once, with cancels, while the role of poller moves around.
func TestManyGoroutinesUnderEverySpin(t *testing.T) {
	for _, processors := range []int{1, 4} {
		for _, spin := range []time.Duration{-1, time.Microsecond, 0} {
			t.Run(fmt.Sprint(processors, "/", spin), func(t *testing.T) {
				defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(processors))
				crowd(t, connect(t, Config{Spin: spin}))
			})
		}
	}
}

func crowd(t *testing.T, p pair) {
	const goroutines, rounds = 12, 40
	ctx := testContext(t)
	counter, err := p.server.Alloc(8, rma.Atomic)
	must(t, err)
	var wg sync.WaitGroup
	repeat := func(step func(i int) error) {
		wg.Go(func() {
			for i := range rounds {
				if err := step(i); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for tag := range uint64(goroutines) {
		size := []int{8, 20 << 10}[tag%2]
		in, out, q, done := make([]byte, size), make([]byte, size), p.client.NewQueue(), make([]Completion, 1)
		repeat(func(i int) error {
			hurried, cancel := context.WithTimeout(ctx, time.Duration(i)*time.Microsecond)
			defer cancel()
			_, err := p.server.Recv(hurried, Match{Tag: tag}, in)
			if errors.Is(err, context.DeadlineExceeded) {
				_, err = p.server.Recv(ctx, Match{Tag: tag}, in)
			}
			return errors.Join(err, p.toClient.Send(ctx, tag, in[:1]))
		})
		repeat(func(i int) error {
			var reply [1]byte
			out[0] = byte(i)
			q.Post(Op{Kind: OpRecv, Match: Match{Tag: tag}, Buf: reply[:]})
			err := errors.Join(p.toServer.Send(ctx, tag, out), second(p.toServer.FetchAdd(ctx, counter.Key(), 0, 1)))
			for n := 0; n == 0 && err == nil; {
				if tag%3 == 0 {
					n, err = q.Poll(done)
					err = errors.Join(err, ctx.Err())
				} else {
					n, err = q.Wait(ctx, done)
				}
			}
			if err == nil && reply[0] != byte(i) {
				err = fmt.Errorf("reply %d to request %d", reply[0], i)
			}
			return errors.Join(err, done[0].Err)
		})
	}
	wg.Wait()
	if sum, err := p.toServer.FetchAdd(ctx, counter.Key(), 0, 0); err != nil || sum != goroutines*rounds {
		t.Fatalf("the sum is %d, %v", sum, err)
	}
}

func TestIdleEndpointSleeps(t *testing.T) {
	p, ctx := connect(t, Config{}), testContext(t)
	received := make(chan error)
	go func() { received <- second(p.server.Recv(ctx, Match{}, nil)) }()
	d := p.server.driver
	eventually(t, "the receiver is parked and the background goroutine sleeps", func() bool {
		d.lock()
		defer d.unlock()
		return d.asleep != nil && d.parked.Len() == 1
	})
	if op := p.server.Stats().Oldest; op.Kind != OpRecv || op.Waiting != "a matching message" {
		t.Errorf("the oldest operation is %+v", op)
	}
	must(t, errors.Join(p.toServer.Send(ctx, 0, nil), <-received))
}

func TestCloseEndsEveryKindOfWait(t *testing.T) {
	goroutines := runtime.NumGoroutine()
	p, ctx := connect(t, Config{}), testContext(t)
	e := p.server
	service, err := e.Service("s", nil)
	must(t, err)
	region, err := service.Alloc(8, rma.Read)
	must(t, err)
	self := e.Self()
	waits := []func() error{
		func() error { return second(e.Accept(ctx)) },
		func() error { return second(e.Recv(ctx, Match{Tag: 1}, nil)) },
		func() error { return second(service.Claim(ctx, Match{})) },
		func() error { return second(service.NewQueue().Wait(ctx, make([]Completion, 1))) },
		func() error { return p.toClient.Send(ctx, 0, make([]byte, 1<<20)) },
		func() error { return self.Send(ctx, 0, make([]byte, 1<<20)) },
	}
	ended := make(chan error)
	for _, wait := range waits {
		go func() { ended <- wait() }()
	}
	eventually(t, "all are waiting", func() bool { return e.Stats().Pending+service.Stats().Pending == 4 })
	var wg sync.WaitGroup
	for _, closeIt := range []func() error{e.Close, e.Close, service.Close, region.Close, p.toClient.Close} {
		wg.Go(func() {
			if err := closeIt(); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	for _, wait := range waits {
		wantError(t, <-ended, ErrClosed)
		wantError(t, wait(), ErrClosed)
	}
	<-self.Done()
	<-service.Self().Done()
	if s := e.Stats(); region.Bytes() != nil || s.Peers+s.Regions+s.Pending+s.Buffered != 0 {
		t.Errorf("a closed endpoint has %+v", s)
	}
	must(t, p.client.Close())
	eventually(t, "the goroutines are gone", func() bool { return runtime.NumGoroutine() <= goroutines })
}

func TestIdlePeersAreSmallAndLeaveNothing(t *testing.T) {
	const peers = 1000
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	p, ctx := connect(t, Config{Spin: -1}), testContext(t)
	before := heap()
	for range peers {
		peer, err := p.client.Connect(ctx, p.server.Addr(), nil)
		must(t, err)
		must(t, peer.Send(ctx, 0, nil))
		must(t, second(p.server.Recv(ctx, Match{}, nil)))
	}
	each := (heap() - before) / (2 * peers)
	for _, peer := range p.client.Peers()[1:] {
		must(t, peer.Close())
	}
	eventually(t, "the server has one peer", func() bool { return p.server.Stats().Peers == 1 })
	left := (heap() - before) / (2 * peers)
	if t.Logf("a peer costs %d bytes, and leaves %d", each, left); each > 2<<10 || left > 64 {
		t.Fail()
	}
}
