// Blobstore keeps named blobs in memory. A client registers a buffer and sends its
// key, and the server pulls or pushes the bytes by RMA, when it has room for them.
// It shows package rpc, with deadlines, retries and graceful shutdown.
//
//	blobstore [-backend NAME] [-listen ADDR]          serves until interrupted
//	blobstore [-backend NAME] HOST put NAME < FILE
//	blobstore [-backend NAME] HOST get NAME > FILE
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/ofi"
	_ "github.com/xfab-io/xfab/fabric/verbs"
	"github.com/xfab-io/xfab/rma"
)

// A request is JSON. The reply is the blob's size; if the room was less, nothing was written.
type request struct {
	Name string
	Key  rma.Key // of the blob to put, or of the room for the one to get
}

const (
	service = "blobs"
	maxName = 255
	maxBlob = 64 << 20
)

func main() {
	log.SetFlags(0)
	backend := flag.String("backend", "auto", "the back end, as in fabric.Config")
	listen := flag.String("listen", ":7640", "where the server listens")
	timeout := flag.Duration("timeout", 10*time.Second, "how long a client keeps trying")
	flag.Parse()

	err := errors.New("usage: blobstore [flags] to serve, or blobstore [flags] HOST put|get NAME")
	switch op := flag.Arg(1); {
	case flag.NArg() == 0:
		err = runServer(fabric.Config{Backend: *backend, Listen: *listen})
	case flag.NArg() == 3 && (op == "put" || op == "get"):
		err = runClient(fabric.Config{Backend: *backend}, flag.Arg(0), op, flag.Arg(2), *timeout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func runServer(cfg fabric.Config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	s, err := newServer(ep)
	if err != nil {
		return err
	}
	fmt.Println("listening at", ep.Addr())
	return s.serve(ctx)
}

func runClient(cfg fabric.Config, addr, op, name string, timeout time.Duration) (err error) {
	var blob []byte
	if op == "put" {
		if blob, err = io.ReadAll(io.LimitReader(os.Stdin, maxBlob+1)); err != nil {
			return err
		}
	}
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	c := newClient(ep, addr)
	if op == "put" {
		return c.put(ctx, name, blob)
	}
	if blob, err = c.get(ctx, name); err == nil {
		_, err = os.Stdout.Write(blob)
	}
	return err
}
