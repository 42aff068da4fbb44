// Pingpong bounces a message between two hosts, then writes to the server's
// memory and reads it back. Only a flag says which back end carries that.
//
//	pingpong [-backend NAME] [-listen ADDR]    serves one client
//	pingpong [-backend NAME] [-n COUNT] HOST   is that client
//
// For the back end "verbs", build it with "-tags verbs".
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/ofi"
	_ "github.com/xfab-io/xfab/fabric/verbs"
	"github.com/xfab-io/xfab/rma"
)

const (
	tagKey = iota
	tagBall
)

func main() {
	log.SetFlags(0)
	backend := flag.String("backend", "auto", "the back end: auto, xdp, udp, shm, verbs or ofi:PROVIDER")
	listen := flag.String("listen", ":7640", "where the server listens")
	count := flag.Int("n", 1000, "how many round trips the client makes")
	flag.Parse()

	var err error
	switch {
	case flag.NArg() > 1 || *count < 1:
		err = errors.New("give the flags first, -n as 1 or more, and at most one host")
	case flag.NArg() == 0:
		err = serve(context.Background(), fabric.Config{Backend: *backend, Listen: *listen})
	default:
		err = play(context.Background(), fabric.Config{Backend: *backend}, flag.Arg(0), *count)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, cfg fabric.Config) error {
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	region, err := ep.Alloc(4096, rma.Read|rma.Write)
	if err != nil {
		return err
	}
	fmt.Println("listening at", ep.Addr())

	peer, err := ep.Accept(ctx)
	if err != nil {
		return err
	}
	if err := peer.Send(ctx, tagKey, region.Key().Bytes()); err != nil {
		return err
	}
	// The client's write and read need no code here.
	for ball := make([]byte, 64); ; {
		msg, err := ep.Recv(ctx, fabric.Match{From: peer, Tag: tagBall}, ball)
		if errors.Is(err, fabric.ErrPeerClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := peer.Send(ctx, tagBall, ball[:msg.Len]); err != nil {
			return err
		}
	}
}

func play(ctx context.Context, cfg fabric.Config, server string, count int) error {
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	peer, err := ep.Connect(ctx, server, nil)
	if err != nil {
		return err
	}
	buf := make([]byte, rma.KeySize)
	if _, err := ep.Recv(ctx, fabric.Match{From: peer, Tag: tagKey}, buf); err != nil {
		return err
	}
	key, err := rma.ParseKey(buf)
	if err != nil {
		return err
	}

	ball, start := make([]byte, 64), time.Now()
	for range count {
		if err := peer.Send(ctx, tagBall, ball); err != nil {
			return err
		}
		if _, err := ep.Recv(ctx, fabric.Match{From: peer, Tag: tagBall}, ball); err != nil {
			return err
		}
	}
	fmt.Printf("%d round trips of %v each, over %v\n", count, time.Since(start)/time.Duration(count), peer.Path())

	written := []byte("hello, remote memory")
	read := make([]byte, len(written))
	if err := peer.Write(ctx, key, 0, written); err != nil {
		return err
	}
	if err := peer.Read(ctx, key, 0, read); err != nil {
		return err
	}
	if !bytes.Equal(read, written) {
		return fmt.Errorf("wrote %q, but read %q", written, read)
	}
	fmt.Printf("wrote and read back %q\n", read)
	return peer.Close()
}
