// Grpc runs an ordinary gRPC service on xfab. Only listen and dialer, below, differ
// from a program on TCP, which "-backend tcp" gives for comparison.
//
//	grpc [-backend NAME] [-listen ADDR]                        serves until interrupted
//	grpc [-backend NAME] [-test unary|stream] HOST:PORT        measures
//
// It is a module of its own, so that the library does not depend on gRPC.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/ofi"
	"github.com/xfab-io/xfab/fabric/stream"
	_ "github.com/xfab-io/xfab/fabric/verbs"
)

// listen and dialer use TCP if ep is nil.
func listen(ep *fabric.Endpoint, addr string) (net.Listener, error) {
	if ep == nil {
		return net.Listen("tcp", addr)
	}
	return stream.Listen(ep, "grpc")
}

func dialer(ctx context.Context, ep *fabric.Endpoint, addr string) (net.Conn, error) {
	if ep == nil {
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	}
	return stream.Dial(ctx, ep, addr+"/grpc")
}

func main() {
	log.SetFlags(0)
	backend := flag.String("backend", "auto", "the back end, as in fabric.Config, or tcp")
	addr := flag.String("listen", ":7640", "where the server listens")
	test := flag.String("test", "unary", "what the client measures: unary or stream")
	duration := flag.Duration("duration", time.Second, "for how long")
	flag.IntVar(&callers, "callers", callers, "how many goroutines make unary calls")
	flag.Parse()
	if flag.NArg() > 1 || tests[*test] == nil || callers < 1 {
		log.Fatal("usage: grpc [flags] to serve, or grpc [-test unary|stream] [flags] HOST:PORT")
	}
	if flag.NArg() == 1 {
		*addr = ""
	}

	var ep *fabric.Endpoint
	var err error
	if *backend != "tcp" {
		if ep, err = fabric.Open(fabric.Config{Backend: *backend, Listen: *addr}); err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	if flag.NArg() == 0 {
		err = serve(ctx, ep, *addr, os.Stdout)
	} else {
		err = measure(ctx, ep, flag.Arg(0), *test, *duration, os.Stdout)
	}
	stop()
	ep.Close()
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, ep *fabric.Endpoint, addr string, out io.Writer) error {
	listener, err := listen(ep, addr)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	pb.RegisterBenchmarkServiceServer(server, echo{})
	context.AfterFunc(ctx, server.GracefulStop)
	if ep != nil {
		addr = ep.Addr()
	} else {
		addr = listener.Addr().String()
	}
	fmt.Fprintln(out, "listening at", addr)
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// connect also returns a function that says what carries the latest connection.
func connect(ep *fabric.Endpoint, addr string) (channel *grpc.ClientConn, path func() string, err error) {
	var latest atomic.Pointer[stream.Conn]
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := dialer(ctx, ep, addr)
		if c, ok := conn.(*stream.Conn); ok {
			latest.Store(c)
		}
		return conn, err
	}
	path = func() string {
		if c := latest.Load(); c != nil {
			return c.Path().String()
		}
		return "tcp"
	}
	// Without TLS, a fabric.Config.Secret would still authenticate and encrypt.
	channel, err = grpc.NewClient("passthrough:///"+addr, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	return channel, path, err
}
