package main

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// put lends blob to the server, and returns once the server has pulled it.
func put(ctx context.Context, ep *fabric.Endpoint, server *fabric.Peer, blob []byte) error {
	region, err := ep.Register(blob, rma.Read)
	if err != nil {
		return err
	}
	defer region.Close()
	if err := server.Send(ctx, 0, region.Key().Bytes()); err != nil {
		return err
	}
	_, err = ep.Recv(ctx, fabric.Match{From: server}, nil)
	return err
}

// take waits for any client's key, and pulls the blob that it opens.
func take(ctx context.Context, ep *fabric.Endpoint) ([]byte, error) {
	buf := make([]byte, rma.KeySize)
	msg, err := ep.Recv(ctx, fabric.Match{}, buf)
	if err != nil {
		return nil, err
	}
	key, err := rma.ParseKey(buf[:msg.Len])
	if err != nil || key.Len() > 64<<20 {
		return nil, errors.Join(errors.New("want the key of up to 64 MiB"), err, msg.From.Close())
	}
	blob := make([]byte, key.Len())
	if err := msg.From.Read(ctx, key, 0, blob); err != nil {
		return nil, err
	}
	return blob, msg.From.Send(ctx, 0, nil)
}
