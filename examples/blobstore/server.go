package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/rpc"
)

const (
	// transfers bounds those in progress, and so their memory, however many clients ask.
	transfers = 16
	// requestTimeout keeps a slow client from holding one.
	requestTimeout = 30 * time.Second
	capacity       = 1 << 30
	entryCost      = 512 // of a name and its place in the map
)

type server struct {
	rpc *rpc.Server

	mu    sync.Mutex
	blobs map[string][]byte // a blob is replaced, never changed, so it can be pushed without the lock
	used  int
}

func newServer(ep *fabric.Endpoint) (*server, error) {
	calls, err := rpc.NewServer(ep, service)
	if err != nil {
		return nil, err
	}
	s := &server{rpc: calls, blobs: map[string][]byte{}}
	calls.MaxCalls = transfers
	calls.Handle("put", handler(s.pull))
	calls.Handle("get", handler(s.push))
	return s, nil
}

// serve answers calls until ctx ends, and then finishes those in hand.
func (s *server) serve(ctx context.Context) error {
	context.AfterFunc(ctx, func() { _ = s.rpc.Shutdown(context.Background()) }) // fails only when its context ends
	return s.rpc.Serve(context.Background())
}

func handler(move func(context.Context, *fabric.Peer, request) (size int, err error)) rpc.Handler {
	return func(ctx context.Context, client *fabric.Peer, text, reply []byte) ([]byte, error) {
		var req request
		if err := json.Unmarshal(text, &req); err != nil {
			return nil, err
		}
		if len(req.Name) > maxName {
			return nil, fmt.Errorf("a name has at most %d bytes", maxName)
		}
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		size, err := move(ctx, client, req)
		return fmt.Append(reply, size), err
	}
}

func (s *server) pull(ctx context.Context, client *fabric.Peer, req request) (size int, err error) {
	if req.Key.Len() > maxBlob {
		return 0, fmt.Errorf("a blob has at most %d MiB", maxBlob>>20)
	}
	blob := make([]byte, req.Key.Len())
	if err := client.Read(ctx, req.Key, 0, blob); err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	used := s.used + entryCost + len(blob)
	if old, ok := s.blobs[req.Name]; ok {
		used -= entryCost + len(old)
	}
	if used > capacity {
		return 0, fmt.Errorf("the store is full at %d MiB", capacity>>20)
	}
	s.blobs[req.Name], s.used = blob, used
	return len(blob), nil
}

func (s *server) push(ctx context.Context, client *fabric.Peer, req request) (size int, err error) {
	s.mu.Lock()
	blob, ok := s.blobs[req.Name]
	s.mu.Unlock()
	if !ok {
		return 0, errors.New("no blob has that name")
	}
	if int64(len(blob)) <= req.Key.Len() {
		err = client.Write(ctx, req.Key, 0, blob)
	}
	return len(blob), err
}
