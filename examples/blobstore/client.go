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
	"github.com/xfab-io/xfab/rma"
)

// A client makes one request at a time. Any number of them can share an endpoint.
type client struct {
	ep     *fabric.Endpoint
	addr   string
	server *fabric.Peer // nil while not connected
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

// call tries until ctx ends, for as long as the server is away. Both requests are
// safe to repeat, so it need not ask whether a failure was fabric.ErrInDoubt.
func (c *client) call(ctx context.Context, op, name string, buf []byte, access rma.Access) (size int, err error) {
	if len(name) > maxName || !utf8.ValidString(name) {
		return 0, fmt.Errorf("a name is at most %d bytes of UTF-8", maxName)
	}
	away := []error{fabric.ErrRefused, fabric.ErrUnreachable, fabric.ErrPeerLost, fabric.ErrPeerClosed}
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		rep, err := c.attempt(ctx, request{Op: op, Name: name}, buf, access)
		if err == nil && rep.Err != "" {
			return 0, fmt.Errorf("%s %q: the server says %q", op, name, rep.Err)
		}
		if err != nil && c.server != nil {
			go c.server.Close() // a late reply must not answer the next request
			c.server = nil
		}
		if !slices.ContainsFunc(away, func(kind error) bool { return errors.Is(err, kind) }) {
			return rep.Size, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return 0, fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (c *client) attempt(ctx context.Context, req request, buf []byte, access rma.Access) (rep reply, err error) {
	if c.server == nil {
		if c.server, err = c.ep.Connect(ctx, c.addr, nil); err != nil {
			return rep, err
		}
	}
	region, err := c.ep.Register(buf, access)
	if err != nil {
		return rep, err
	}
	defer region.Close() // from then on the server cannot touch buf, however late it is
	req.Key = region.Key()
	text, err := json.Marshal(req)
	if err != nil {
		return rep, err
	}
	if err := c.server.Send(ctx, 0, text); err != nil {
		return rep, err
	}
	text = make([]byte, maxMessage)
	msg, err := c.ep.Recv(ctx, fabric.Match{From: c.server}, text)
	if err == nil {
		err = json.Unmarshal(text[:msg.Len], &rep)
	}
	return rep, err
}
