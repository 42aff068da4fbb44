// Kvcache is a key-value cache whose look-ups are one-sided: a client reads the
// server's table by RMA, and no code of the server's runs. Only a set is a message.
//
//	kvcache [-backend NAME] [-listen ADDR]        serves
//	kvcache [-backend NAME] HOST KEY VALUE        sets
//	kvcache [-backend NAME] HOST KEY              gets
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/xfab-io/xfab/fabric"
	_ "github.com/xfab-io/xfab/fabric/ofi"
	_ "github.com/xfab-io/xfab/fabric/verbs"
)

func main() {
	log.SetFlags(0)
	backend := flag.String("backend", "auto", "the back end, as in fabric.Config")
	listen := flag.String("listen", ":7640", "where the server listens")
	flag.Parse()

	err := errors.New("usage: kvcache [flags] to serve, or kvcache [flags] HOST KEY [VALUE]")
	switch flag.NArg() {
	case 0:
		err = runServer(fabric.Config{Backend: *backend, Listen: *listen})
	case 2, 3:
		err = runClient(fabric.Config{Backend: *backend}, flag.Arg(0), flag.Arg(1), flag.Args()[2:])
	}
	if err != nil {
		log.Fatal(err)
	}
}

func runServer(cfg fabric.Config) error {
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	s, err := newServer(ep, 4096)
	if err != nil {
		return err
	}
	fmt.Println("listening at", ep.Addr())
	return s.serve(context.Background())
}

func runClient(cfg fabric.Config, addr, key string, value []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	ep, err := fabric.Open(cfg)
	if err != nil {
		return err
	}
	defer ep.Close()
	c, err := dial(ctx, ep, addr)
	if err != nil {
		return err
	}
	if len(value) > 0 {
		return c.set(ctx, key, value[0])
	}
	found, err := c.get(ctx, key)
	if err == nil {
		fmt.Printf("%q\n", found)
	}
	return err
}
