package main

// Nothing here knows of xfab. The service is the one that gRPC ships for
// benchmarks, so there is no code to generate.

import (
	"context"
	"errors"
	"io"

	pb "google.golang.org/grpc/interop/grpc_testing"
)

type echo struct {
	pb.UnimplementedBenchmarkServiceServer
}

func (echo) UnaryCall(_ context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: req.Payload}, nil
}

func (echo) StreamingCall(call pb.BenchmarkService_StreamingCallServer) error {
	for {
		req, err := call.Recv()
		if err == nil {
			err = call.Send(&pb.SimpleResponse{Payload: req.Payload})
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// StreamingFromClient answers once it has read everything.
func (echo) StreamingFromClient(call pb.BenchmarkService_StreamingFromClientServer) error {
	for {
		if _, err := call.Recv(); errors.Is(err, io.EOF) {
			return call.SendAndClose(&pb.SimpleResponse{})
		} else if err != nil {
			return err
		}
	}
}
