package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/rpc"
	"github.com/xfab-io/xfab/rma"
)

// A client serves any number of goroutines.
type client struct {
	ep  *fabric.Endpoint
	rpc *rpc.Client
}

func newClient(ep *fabric.Endpoint, addr string) *client {
	return &client{ep: ep, rpc: rpc.NewClient(ep, addr, service)}
}

func (c *client) put(ctx context.Context, name string, blob []byte) error {
	_, err := c.call(ctx, "put", name, blob, rma.Read)
	return err
}

func (c *client) get(ctx context.Context, name string) ([]byte, error) {
	for room := make([]byte, 64<<10); ; {
		size, err := c.call(ctx, "get", name, room, rma.Write)
		switch {
		case err != nil:
			return nil, err
		case size < 0 || size > maxBlob:
			return nil, fmt.Errorf("the server claims a blob of %d bytes", size)
		case size <= len(room):
			return room[:size], nil
		}
		room = make([]byte, size)
	}
}

// call tries until ctx ends, for as long as the server is away or full. Both methods
// are safe to repeat. One that is not would be tried again only after rpc.ErrNotRun.
func (c *client) call(ctx context.Context, method, name string, buf []byte, access rma.Access) (size int, err error) {
	if len(name) > maxName || !utf8.ValidString(name) {
		return 0, fmt.Errorf("a name is at most %d bytes of UTF-8", maxName)
	}
	passing := []error{fabric.ErrRefused, fabric.ErrUnreachable, fabric.ErrPeerLost, fabric.ErrPeerClosed, fabric.ErrLimit}
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		size, err := c.attempt(ctx, method, name, buf, access)
		if !slices.ContainsFunc(passing, func(kind error) bool { return errors.Is(err, kind) }) {
			return size, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return 0, fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (c *client) attempt(ctx context.Context, method, name string, buf []byte, access rma.Access) (size int, err error) {
	region, err := c.ep.Register(buf, access)
	if err != nil {
		return 0, err
	}
	defer region.Close() // from then on the server cannot touch buf, however late it is
	text, err := json.Marshal(request{Name: name, Key: region.Key()})
	if err == nil {
		text, err = c.rpc.Call(ctx, method, text, nil)
	}
	if err == nil {
		err = json.Unmarshal(text, &size)
	}
	return size, err
}
