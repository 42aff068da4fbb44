package rpc

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

var soakCalls = flag.Int64("calls", 4000, "how many calls TestNothingLeaks makes on each back end")

var backends = []string{"udp", "shm"}

func TestEverySizeComesBackAppended(t *testing.T) {
	data := make([]byte, 1<<20)
	rand.Read(data)
	const longestShort = maxMessage - requestHead - len("echo")
	for _, backend := range backends {
		p := newPair(t, backend, 0)
		for _, size := range []int{0, 1, longestShort, longestShort + 1, maxMessage - 1, maxMessage, len(data)} {
			got, err := p.client.Call(t.Context(), "echo", data[:size], []byte("before"))
			if rest, ok := bytes.CutPrefix(got, []byte("before")); err != nil || !ok || !bytes.Equal(rest, data[:size]) {
				t.Errorf("%s: %d bytes came back as %d: %v", backend, size, len(got), err)
			}
		}
	}
}

func TestALongReplySurvivesAGrownBuffer(t *testing.T) {
	data := make([]byte, 2*maxMessage)
	rand.Read(data)
	p := newPair(t, "udp", 0)
	// The first two grow the slot's buffer past maxMessage, so that the others would fit in it.
	for _, size := range []int{14000, maxMessage - 100, maxMessage, maxMessage + 1000} {
		if got, err := p.client.Call(t.Context(), "echo", data[:size], nil); err != nil || !bytes.Equal(got, data[:size]) {
			t.Errorf("%d bytes came back changed: %v", size, err)
		}
	}
}

func TestCallsCountWithTheirEndpoint(t *testing.T) {
	p := newPair(t, "udp", 0)
	must(t, p.call(t.Context(), "echo", ""))
	for _, ep := range []*fabric.Endpoint{p.near, p.far} {
		if s := ep.Stats(); s.Peers != 1 || s.MessagesSent != 1 || s.MessagesReceived != 1 {
			t.Errorf("after one call, an endpoint has %+v", s)
		}
	}
}

func TestErrorsTellWhatRan(t *testing.T) {
	p, ctx, huge := newPair(t, "udp", 0), t.Context(), make([]byte, MaxSize+1)
	p.Handle("fail", func(context.Context, *fabric.Peer, []byte, []byte) ([]byte, error) { return nil, errors.New("no\x1b") })
	p.Handle("huge", func(context.Context, *fabric.Peer, []byte, []byte) ([]byte, error) { return huge, nil })
	err := p.call(ctx, "fail", "")
	if expect(t, err, errHandler); !strings.HasSuffix(err.Error(), `"no\x1b"`) {
		t.Errorf("the text is %q", err)
	}
	expect(t, p.call(ctx, "huge", ""), errHandler)
	expect(t, p.call(ctx, "none", ""), ErrNotRun, fabric.ErrUnsupported)
	expect(t, p.call(ctx, strings.Repeat("m", maxMethod+1), ""), ErrNotRun, fabric.ErrInvalid)
	expect(t, p.call(nil, "echo", ""), ErrNotRun, fabric.ErrInvalid) //nolint:staticcheck // the mistake under test
	_, err = p.client.Call(ctx, "echo", huge, nil)
	expect(t, err, ErrNotRun, fabric.ErrLimit)
	ended, cancel := context.WithCancel(ctx)
	cancel()
	expect(t, p.call(ended, "echo", ""), ErrNotRun, context.Canceled)

	_, err = p.far.Service("plain", nil)
	must(t, err)
	for client, cause := range map[*Client]error{
		NewClient(p.near, p.far.Addr(), "absent"): fabric.ErrRefused,
		NewClient(p.near, p.far.Addr(), "plain"):  fabric.ErrRefused,
		NewClient(p.near, p.far.Addr(), ""):       fabric.ErrInvalid,
		NewClient(nil, p.far.Addr(), "test"):      fabric.ErrInvalid,
	} {
		_, err := client.Call(ctx, "echo", nil, nil)
		expect(t, err, ErrNotRun, cause)
		must(t, client.Close())
	}
	must(t, errors.Join(p.call(ctx, "echo", ""), p.client.Close()))
	expect(t, p.call(ctx, "echo", ""), ErrNotRun, fabric.ErrClosed)
}

func TestMalformedRequestsAreRefused(t *testing.T) {
	p := newPair(t, "udp", 0)
	peer, err := p.near.Connect(t.Context(), p.far.Addr()+"/test", []byte(greeting))
	must(t, err)
	must(t, peer.Send(t.Context(), 1, make([]byte, maxMessage+1)))
	for _, message := range [][]byte{
		nil, {shortReply}, appendRequest(nil, shortRequest, 0, "echo", nil)[:requestHead+1], appendRequest(nil, longRequest, 0, "echo", []byte("no key")),
	} {
		var answer [1]byte
		must(t, peer.Send(t.Context(), 2, message))
		if _, err := p.near.Recv(t.Context(), fabric.Match{Tag: 2}, answer[:]); err != nil || answer[0] != unreadable {
			t.Errorf("%q got %d, %v", message, answer, err)
		}
	}
	must(t, p.call(t.Context(), "echo", ""))
}

func TestTheClientWithTheBacklogPays(t *testing.T) {
	p := newPair(t, "udp", 0)
	s, err := NewServer(p.far, "unserved")
	must(t, err)
	var near, far [2]*fabric.Peer
	for i := range near {
		near[i], err = p.near.Connect(t.Context(), s.ep.Addr(), []byte(greeting))
		must(t, err)
		far[i], err = s.ep.Accept(t.Context())
		must(t, err)
	}
	const hog, innocent = 0, 1
	r := newReceiver(s, 1)
	for range mostNotices {
		r.notify(callKey{far[hog], 1}, noMethod)
	}
	r.notify(callKey{far[innocent], 1}, noMethod)
	unsent := r.ops[receives:]
	if unsent[len(unsent)-1].Peer != far[innocent] {
		t.Fatal("the innocent client gets no answer")
	}
	<-near[hog].Done()
	must(t, far[innocent].Err())

	for range 2 * spareNotices {
		r.notify(callKey{far[innocent], 1}, noMethod)
	}
	if unsent = r.ops[receives:]; receives+2*mostCalls+len(unsent) > p.far.Limits().MaxQueued {
		t.Errorf("%d notices leave no room for the replies", len(unsent))
	}
	for _, op := range unsent {
		r.sent(op.ID)
	}
	if len(r.notices)+len(r.backlog) > 0 {
		t.Errorf("%d notices and %d clients are left", len(r.notices), len(r.backlog))
	}
}

func TestAClientWithAKeyReachesNoRegion(t *testing.T) {
	for _, backend := range backends {
		p := newPair(t, backend, 0)
		region, err := p.far.Alloc(8, rma.Read|rma.Write)
		must(t, err)
		peer, err := p.near.Connect(t.Context(), p.ep.Addr(), []byte(greeting))
		must(t, err)
		for _, access := range []func(context.Context, rma.Key, int64, []byte) error{peer.Read, peer.Write} {
			if err := access(t.Context(), region.Key(), 0, make([]byte, 8)); !errors.Is(err, rma.ErrBadKey) {
				t.Errorf("%s: got %v", backend, err)
			}
		}
	}
}

// bothWays runs a test with handlers on goroutines of their own, and on the receiver's.
func bothWays(t *testing.T, test func(t *testing.T, p *pair, handle func(string, Handler))) {
	t.Run("detached", func(t *testing.T) { p := newPair(t, "udp", 4); test(t, p, p.Handle) })
	t.Run("receiver", func(t *testing.T) { p := newPair(t, "udp", 4); test(t, p, p.handleQuickly) })
}

func TestAPanicFailsOneCall(t *testing.T) {
	log.SetOutput(new(strings.Builder))
	defer log.SetOutput(os.Stderr)
	bothWays(t, func(t *testing.T, p *pair, handle func(string, Handler)) {
		for _, crash := range []func(){func() { panic("oops") }, runtime.Goexit} {
			for range 5 { // more than its limit of calls
				handle("crash", func(context.Context, *fabric.Peer, []byte, []byte) ([]byte, error) { crash(); return nil, nil })
				expect(t, p.call(t.Context(), "crash", ""), errHandler)
				must(t, p.call(t.Context(), "echo", ""))
			}
		}
	})
}

func TestSlowCallsHoldUpNoOtherUntilTheLimit(t *testing.T) {
	bothWays(t, func(t *testing.T, p *pair, handle func(string, Handler)) {
		hold, entered, release := holder()
		var held []<-chan error
		for range p.MaxCalls {
			must(t, p.call(t.Context(), "echo", ""))
			handle("hold", hold)
			held = append(held, p.start(t.Context(), "hold", ""))
			<-entered
		}
		expect(t, p.call(t.Context(), "echo", ""), ErrNotRun, fabric.ErrLimit)
		close(release)
		for _, done := range held {
			must(t, <-done)
		}
		must(t, p.call(t.Context(), "echo", ""))
	})
}

func TestTheHandlerLearnsThatItsCallerHasGone(t *testing.T) {
	bothWays(t, func(t *testing.T, p *pair, handle func(string, Handler)) {
		hold, entered, _ := holder()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		handle("hold", hold)
		done := p.start(ctx, "hold", "")
		inside := <-entered
		if deadline, _ := inside.Deadline(); (time.Until(deadline)-time.Hour).Abs() > time.Minute || inside.Err() != nil {
			t.Errorf("the handler's deadline is %v, and its error %v", deadline, inside.Err())
		}
		cancel()
		expect(t, <-done, fabric.ErrInDoubt, context.Canceled)
		<-inside.Done()

		handle("hold", hold)
		done = p.start(t.Context(), "hold", "")
		inside = <-entered
		must(t, p.client.Close())
		expect(t, <-done, fabric.ErrInDoubt, fabric.ErrClosed)
		<-inside.Done()
	})
}

func TestShutdownDrains(t *testing.T) {
	bothWays(t, func(t *testing.T, p *pair, handle func(string, Handler)) {
		hold, entered, release := holder()
		handle("hold", hold)
		held, down := p.start(t.Context(), "hold", ""), make(chan error, 1)
		<-entered
		go func() { down <- p.Shutdown(t.Context()) }()
		for !p.draining.Load() {
			runtime.Gosched()
		}
		if expect(t, p.call(t.Context(), "echo", ""), ErrNotRun, fabric.ErrRefused); len(down) > 0 {
			t.Error("Shutdown did not wait")
		}
		_, err := NewClient(p.near, p.far.Addr(), "test").Call(t.Context(), "echo", nil, nil)
		expect(t, err, ErrNotRun, refusals[draining])
		close(release)
		must(t, errors.Join(<-held, <-down, <-p.served))
		expect(t, p.call(t.Context(), "echo", ""), ErrNotRun, fabric.ErrRefused)
	})
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	p := newPair(t, "udp", 0)
	never, entered := make(chan struct{}), make(chan context.Context)
	defer close(never)
	p.handleQuickly("stuck", func(ctx context.Context, _ *fabric.Peer, _, _ []byte) ([]byte, error) {
		entered <- ctx
		<-never
		return nil, nil
	})
	held := p.start(t.Context(), "stuck", "")
	inside := <-entered
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := p.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) || inside.Err() == nil || <-p.served == nil {
		t.Errorf("Shutdown gave %v, and the handler has %v", err, inside.Err())
	}
	expect(t, <-held, fabric.ErrInDoubt, fabric.ErrPeerClosed)

	unserved, err := NewServer(p.far, "test")
	must(t, err)
	must(t, errors.Join(unserved.Shutdown(t.Context()), unserved.Serve(t.Context())))
}

func TestRestartsCostOnlyTheCallsInFlight(t *testing.T) {
	const callers, restarts = 8, 3
	for _, drains := range []bool{true, false} {
		p := newPair(t, "udp", 0)
		var runs, outcomes sync.Map
		var answered, doubts atomic.Int64
		var stop atomic.Bool
		count := func(_ context.Context, _ *fabric.Peer, request, reply []byte) ([]byte, error) {
			if _, again := runs.LoadOrStore(string(request), true); again {
				t.Errorf("call %s ran twice", request)
			}
			return reply, nil
		}
		p.Handle("echo", count)
		var group sync.WaitGroup
		for caller := range callers {
			group.Go(func() {
				for i := 0; !stop.Load(); i++ {
					name := fmt.Sprint(caller, "/", i)
					err := p.call(t.Context(), "echo", name)
					if outcomes.Store(name, err); err == nil {
						answered.Add(1)
					} else {
						time.Sleep(time.Millisecond)
					}
				}
			})
		}
		for restart := 0; ; restart++ {
			for enough := answered.Load() + 200; answered.Load() < enough; {
				time.Sleep(time.Millisecond)
			}
			if restart == restarts {
				break
			}
			if drains {
				must(t, p.Shutdown(t.Context()))
			}
			p.far.Close()
			if err := <-p.served; !drains && !errors.Is(err, fabric.ErrClosed) {
				t.Errorf("Serve gave %v", err)
			}
			p.far = open(t, "udp", p.far.Addr())
			p.serve(t, 0, count)
		}
		stop.Store(true)
		group.Wait()
		for name, outcome := range outcomes.Range {
			err, _ := outcome.(error)
			if _, ran := runs.Load(name); errors.Is(err, fabric.ErrInDoubt) {
				doubts.Add(1)
			} else if ran != (err == nil) {
				t.Errorf("call %s gave %v, and that it ran is %v", name, err, ran)
			}
		}
		if n := doubts.Load(); drains && n > 0 || n > callers*restarts {
			t.Errorf("%d calls are in doubt, and that the server drained is %v", n, drains)
		}
	}
}

func TestNothingLeaks(t *testing.T) {
	huge := make([]byte, MaxSize+1)
	for _, backend := range backends {
		p := newPair(t, backend, 0)
		p.Handle("sized", func(_ context.Context, _ *fabric.Peer, request, _ []byte) ([]byte, error) {
			time.Sleep(time.Duration(le.Uint32(request[4:])))
			return huge[:le.Uint32(request)], nil
		})
		must(t, p.call(t.Context(), "echo", ""))
		goroutines := runtime.NumGoroutine()
		var next, late atomic.Int64
		var group sync.WaitGroup
		for range 32 {
			group.Go(func() {
				request, reply := make([]byte, 40<<10), []byte(nil)
				for i := next.Add(1); i <= *soakCalls && !t.Failed(); i = next.Add(1) {
					in, out, delay, timeout, want := request[:8], 8<<10, time.Duration(0), time.Minute, error(nil)
					switch i % 50 {
					case 0, 1:
						out, delay, timeout = out<<(2*(i%2)), 5*time.Millisecond, time.Millisecond
					case 2, 3, 4: // given up at any stage
						in, out, timeout = request[:8+int(i%2)*32<<10], 32<<10, time.Duration(i%997)*time.Microsecond
					case 5:
						in, want = huge, ErrNotRun
					case 6:
						out, want = len(huge), errHandler
					}
					le.PutUint64(request, uint64(out)|uint64(delay)<<32)
					deadline, cancels := timeout, i/50%2 == 0 && timeout < time.Minute
					if cancels {
						deadline = time.Minute
					}
					ctx, cancel := context.WithTimeout(t.Context(), deadline)
					if cancels {
						time.AfterFunc(timeout, cancel)
					}
					var err error
					if reply, err = p.client.Call(ctx, "sized", in, reply[:0]); timeout < time.Minute && err != nil {
						late.Add(1)
					} else if expect(t, err, want); err == nil && len(reply) != out || want == nil && err != nil {
						t.Errorf("%d of %d bytes: %v", len(reply), out, err)
					}
					cancel()
				}
			})
		}
		group.Wait()
		if late.Load() < *soakCalls/100 {
			t.Errorf("only %d calls were given up", late.Load())
		}
		eventually(t, func() error {
			near, far := p.client.ep.Stats(), p.ep.Stats()
			if near.Unreceived+near.Pending+near.Regions+near.Buffered+far.Unreceived+far.Buffered > 0 || far.Pending != receives {
				return fmt.Errorf("%s: the client has %+v\nand the server %+v", backend, near, far)
			}
			if n := runtime.NumGoroutine(); n > goroutines {
				return fmt.Errorf("%s: %d goroutines became %d", backend, goroutines, n)
			}
			return nil
		})
		must(t, p.Shutdown(t.Context())) // which waits for every slot
	}
}

func TestSmallCallsPassALongOne(t *testing.T) {
	if testing.Short() {
		t.Skip("moves 64 MiB eight times")
	}
	near, far := make([]byte, MaxSize), make([]byte, MaxSize)
	for _, backend := range backends {
		p := newPair(t, backend, 0)
		region, err := p.near.Register(near, rma.Read|rma.Write)
		must(t, err)
		p.Handle("move", func(ctx context.Context, from *fabric.Peer, request, _ []byte) ([]byte, error) {
			switch string(request[:min(len(request), 5)]) {
			case "read":
				return nil, from.Read(ctx, region.Key(), 0, far)
			case "write":
				return nil, from.Write(ctx, region.Key(), 0, far)
			case "reply":
				return far, nil
			}
			return nil, nil
		})
		for _, request := range [][]byte{[]byte("read"), []byte("write"), []byte("reply"), near} {
			// A call that waited for the transfer would end with it, so the transfer would not be pending after two.
			const enough, tries = 5, 5
			passed := 0
			for try := 0; try < tries && passed < enough; try++ {
				done := make(chan error, 1)
				go func() {
					_, err := p.client.Call(t.Context(), "move", request, near[:0])
					done <- err
				}()
				for passed = 0; len(done) == 0; {
					must(t, p.call(t.Context(), "echo", ""))
					if p.ep.Stats().Pending > receives {
						passed++
					}
				}
				must(t, <-done)
			}
			if passed < enough {
				t.Errorf("%s: %d calls passed a request %.5q of %d bytes", backend, passed, request, len(request))
			}
		}
	}
}
