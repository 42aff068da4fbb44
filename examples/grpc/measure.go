package main

import (
	"context"
	"fmt"
	"io"
	"slices"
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

func unaryLatency(ctx context.Context, client pb.BenchmarkServiceClient, duration time.Duration) (string, error) {
	var times []time.Duration
	req, start := request(make([]byte, 64)), time.Now()
	for len(times) == 0 || time.Since(start) < duration {
		before := time.Now()
		if _, err := client.UnaryCall(ctx, req); err != nil {
			return "", err
		}
		times = append(times, time.Since(before))
	}
	seconds := time.Since(start).Seconds()
	slices.Sort(times)
	return fmt.Sprintf("%d calls in %.4f s, median %.1f µs", len(times), seconds, times[len(times)/2].Seconds()*1e6), nil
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
