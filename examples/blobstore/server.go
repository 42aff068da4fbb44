package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

const (
	// workers bounds the transfers in progress, and so their memory, however many clients ask.
	workers = 16
	// requestTimeout keeps a slow client from holding a worker.
	requestTimeout = 30 * time.Second
	capacity       = 1 << 30
	entryCost      = 512 // of a name and its place in the map
)

type server struct {
	ep *fabric.Endpoint

	mu    sync.Mutex
	blobs map[string][]byte // a blob is replaced, never changed, so it can be pushed without the lock
	used  int
}

func newServer(ep *fabric.Endpoint) *server { return &server{ep: ep, blobs: map[string][]byte{}} }

// serve takes requests until ctx ends, and returns once those in hand are answered.
// It keeps nothing for a client: each message brings the Peer to answer.
func (s *server) serve(ctx context.Context) {
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			buf := make([]byte, maxMessage)
			for {
				msg, err := s.ep.Recv(ctx, fabric.Match{}, buf)
				if err == nil {
					err = s.answer(context.WithoutCancel(ctx), msg.From, buf[:msg.Len])
				} else if ctx.Err() != nil || errors.Is(err, fabric.ErrClosed) {
					return
				}
				if err != nil {
					log.Print(err)
					msg.From.Close() // so that it does not wait for a reply
				}
			}
		})
	}
	group.Wait()
}

func (s *server) answer(ctx context.Context, client *fabric.Peer, text []byte) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var req request
	var rep reply
	err := json.Unmarshal(text, &req)
	switch {
	case err != nil:
	case len(req.Name) > maxName:
		err = fmt.Errorf("a name has at most %d bytes", maxName)
	case req.Op == "put":
		err = s.pull(ctx, client, req)
	case req.Op == "get":
		rep.Size, err = s.push(ctx, client, req)
	default:
		err = fmt.Errorf("%.20q is neither put nor get", req.Op)
	}
	if err != nil {
		rep.Err = err.Error()
	}
	if text, err = json.Marshal(rep); err != nil {
		return err
	}
	return client.Send(ctx, 0, text)
}

func (s *server) pull(ctx context.Context, client *fabric.Peer, req request) error {
	if req.Key.Len() > maxBlob {
		return fmt.Errorf("a blob has at most %d MiB", maxBlob>>20)
	}
	blob := make([]byte, req.Key.Len())
	if err := client.Read(ctx, req.Key, 0, blob); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	used := s.used + entryCost + len(blob)
	if old, ok := s.blobs[req.Name]; ok {
		used -= entryCost + len(old)
	}
	if used > capacity {
		return fmt.Errorf("the store is full at %d MiB", capacity>>20)
	}
	s.blobs[req.Name], s.used = blob, used
	return nil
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
