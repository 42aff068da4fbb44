package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/xfab-io/xfab/fabric"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T) *fabric.Endpoint {
	t.Helper()
	ep, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0", PeerTimeout: time.Minute})
	must(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// start serves until stop, which begins a graceful stop. The channel gives its outcome.
func start(t *testing.T, ep *fabric.Endpoint) (addr string, stop func(), stopped chan error) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	printed, out := io.Pipe()
	stopped = make(chan error, 1)
	go func() {
		err := serve(ctx, ep, "127.0.0.1:0", out)
		out.CloseWithError(err)
		stopped <- err
	}()
	line, err := bufio.NewReader(printed).ReadString('\n')
	must(t, err)
	return strings.TrimSpace(strings.TrimPrefix(line, "listening at ")), stop, stopped
}

func newClient(t *testing.T, addr string) pb.BenchmarkServiceClient {
	t.Helper()
	channel, _, err := connect(open(t), addr)
	must(t, err)
	t.Cleanup(func() { channel.Close() })
	return pb.NewBenchmarkServiceClient(channel)
}

func TestConcurrentCallsAndStreams(t *testing.T) {
	addr, _, _ := start(t, open(t))
	client := newClient(t, addr)
	var callers sync.WaitGroup
	for i := range 8 {
		call, err := client.StreamingCall(t.Context())
		must(t, err)
		callers.Go(func() {
			for _, size := range []int{0, 1, 64, 20_000, 1 << 20} {
				body := bytes.Repeat([]byte{byte(i), 1, 2}, size)[:size]
				unary, err := client.UnaryCall(t.Context(), request(body))
				err = errors.Join(err, call.Send(request(body)))
				streamed, again := call.Recv()
				if err != nil || again != nil || !bytes.Equal(unary.GetPayload().GetBody(), body) || !bytes.Equal(streamed.GetPayload().GetBody(), body) {
					t.Errorf("%d bytes did not come back: %v, %v", size, err, again)
				}
			}
			err := call.CloseSend()
			if _, end := call.Recv(); err != nil || !errors.Is(end, io.EOF) {
				t.Errorf("the stream ended with %v, %v", err, end)
			}
		})
	}
	callers.Wait()
}

func TestGracefulStopAndReconnection(t *testing.T) {
	ep := open(t)
	addr, stop, stopped := start(t, ep)
	client := newClient(t, addr)
	call, err := client.StreamingCall(t.Context())
	must(t, err)
	exchange := func() {
		must(t, call.Send(request(nil)))
		_, err := call.Recv()
		must(t, err)
	}
	exchange()
	stop()
	for err == nil {
		_, err = client.UnaryCall(t.Context(), request(nil))
	}
	if status.Code(err) != codes.Unavailable {
		t.Errorf("a call to a server that is stopping: %v", err)
	}
	exchange() // the open call outlives the listener
	must(t, call.CloseSend())
	must(t, <-stopped)

	start(t, ep)
	_, err = client.UnaryCall(t.Context(), request(nil), grpc.WaitForReady(true))
	must(t, err)
}

func TestMeasure(t *testing.T) {
	for path, eps := range map[string][2]*fabric.Endpoint{"tcp": {}, "shm": {open(t), open(t)}} {
		addr, _, _ := start(t, eps[0])
		for test, unit := range map[string]string{"unary": "µs", "stream": "Gbit/s"} {
			var out strings.Builder
			must(t, measure(t.Context(), eps[1], addr, test, 0, &out))
			if !strings.HasPrefix(out.String(), "1 ") || !strings.Contains(out.String(), unit+", over "+path) {
				t.Errorf("%s on %s printed %q", test, path, out.String())
			}
		}
	}
}
