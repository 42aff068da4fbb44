package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/xfab-io/xfab/fabric"
)

// Each test runs at least once and for at least its duration. "make compare" reads what they return.
var tests = map[string]func(context.Context, pb.BenchmarkServiceClient, time.Duration) (string, error){
	"unary": unaryLatency, "stream": streamBandwidth,
}

func measure(ctx context.Context, ep *fabric.Endpoint, addr, test string, duration time.Duration, out io.Writer) error {
	channel, path, err := connect(ep, addr)
	if err != nil {
		return err
	}
	defer channel.Close()
	client := pb.NewBenchmarkServiceClient(channel)
	const warmUp = 100 * time.Millisecond // for gRPC's windows to open, and AF_XDP to join in
	if _, err := tests[test](ctx, client, warmUp); err != nil {
		return err
	}
	result, err := tests[test](ctx, client, duration)
	if err == nil {
		fmt.Fprintf(out, "%s, over %s\n", result, path())
	}
	return err
}

func request(body []byte) *pb.SimpleRequest {
	return &pb.SimpleRequest{Payload: &pb.Payload{Body: body}}
}

// callers share one channel, as gRPC advises.
var callers = 1

func unaryLatency(ctx context.Context, client pb.BenchmarkServiceClient, duration time.Duration) (string, error) {
	each, errs := make([][]time.Duration, callers), make([]error, callers)
	var group sync.WaitGroup
	start := time.Now()
	for i := range callers {
		group.Go(func() {
			for req := request(make([]byte, 64)); errs[i] == nil && (len(each[i]) == 0 || time.Since(start) < duration); {
				before := time.Now()
				_, errs[i] = client.UnaryCall(ctx, req)
				each[i] = append(each[i], time.Since(before))
			}
		})
	}
	group.Wait()
	seconds, times := time.Since(start).Seconds(), slices.Concat(each...)
	slices.Sort(times)
	percentile := func(p int) float64 { return times[len(times)*p/100].Seconds() * 1e6 }
	return fmt.Sprintf("%d calls in %.4f s, median %.1f µs, p99 %.1f µs", len(times), seconds, percentile(50), percentile(99)), cmp.Or(errs...)
}

func streamBandwidth(ctx context.Context, client pb.BenchmarkServiceClient, duration time.Duration) (string, error) {
	const size = 1 << 20
	call, err := client.StreamingFromClient(ctx)
	if err != nil {
		return "", err
	}
	req, start, sent := request(make([]byte, size)), time.Now(), 0
	for (sent == 0 || time.Since(start) < duration) && call.Send(req) == nil {
		sent++
	}
	if _, err := call.CloseAndRecv(); err != nil { // also says why a Send failed
		return "", err
	}
	seconds := time.Since(start).Seconds()
	return fmt.Sprintf("%d messages in %.4f s, %.2f Gbit/s", sent, seconds, float64(sent)*size*8/seconds/1e9), nil
}
