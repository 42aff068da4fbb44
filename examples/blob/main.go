// Blob is the smallest blob store: the client registers a buffer and sends its
// key, and the server pulls it by RMA. Both sides are in blob.go; the directory
// blobstore has the full version.
//
//	blob [-backend NAME] [-listen ADDR]    prints the size and hash of each blob
//	blob [-backend NAME] HOST FILE         puts one
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/ofi"
	_ "github.com/xfab-io/xfab/fabric/verbs"
)

func main() {
	log.SetFlags(0)
	backend := flag.String("backend", "auto", "the back end, as in fabric.Config")
	listen := flag.String("listen", ":7640", "where the server listens")
	flag.Parse()

	err := errors.New("usage: blob [flags] to serve, or blob [flags] HOST FILE")
	switch flag.NArg() {
	case 0:
		err = serve(context.Background(), fabric.Config{Backend: *backend, Listen: *listen}, os.Stdout)
	case 2:
		err = putFile(context.Background(), fabric.Config{Backend: *backend}, flag.Arg(0), flag.Arg(1))
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, cfg fabric.Config, out io.Writer) error {
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	fmt.Fprintln(out, "listening at", ep.Addr())
	for ctx.Err() == nil {
		if blob, err := take(ctx, ep); err != nil {
			log.Print(err) // one client's trouble
		} else {
			fmt.Fprintf(out, "%d bytes, SHA-256 %x\n", len(blob), sha256.Sum256(blob))
		}
	}
	return nil
}

func putFile(ctx context.Context, cfg fabric.Config, addr, file string) error {
	blob, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	server, err := ep.Connect(ctx, addr, nil)
	if err != nil {
		return err
	}
	return put(ctx, ep, server, blob)
}
