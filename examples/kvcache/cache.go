package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

const service = "kvcache"

var errMiss = errors.New("the key is not in the cache")

type server struct {
	ep    *fabric.Endpoint
	table []byte
}

// newServer opens the table to readers, who need nothing more from this program.
func newServer(ep *fabric.Endpoint, slots int) (*server, error) {
	region, err := ep.Alloc(slots*slotSize, rma.Read)
	if err != nil {
		return nil, err
	}
	s, empty := &server{table: region.Bytes()}, pack("", "")
	for i := range slots {
		copy(s.table[i*slotSize:], empty[:])
	}
	// The service opens only now that there is a key to give to each dialer.
	s.ep, err = ep.Service(service, func(*fabric.Peer) ([]byte, error) { return region.Key().Bytes(), nil })
	return s, err
}

// serve applies sets, each a packed slot, in place of whatever was there. The
// endpoint must stay open until it returns, since closing that frees the table.
func (s *server) serve(ctx context.Context) error {
	for {
		var entry slot
		msg, err := s.ep.Recv(ctx, fabric.Match{}, entry[:])
		if msg.From == nil {
			return err
		}
		if key, _, whole := entry.unpack(); err == nil && whole {
			copy(s.table[offsetOf(key, int64(len(s.table))):], entry[:])
			err = confirm(ctx, msg.From)
		} else {
			err = fmt.Errorf("%v sent no valid entry", msg.From)
		}
		if err != nil {
			log.Print(err)
			go msg.From.Close()
		}
	}
}

// confirm waits only for a client that has long stopped taking its replies.
func confirm(ctx context.Context, client *fabric.Peer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	return client.Send(ctx, 0, nil)
}

// A client takes any number of gets at once, but one set at a time, and none after one has failed.
type client struct {
	ep     *fabric.Endpoint
	server *fabric.Peer
	table  rma.Key
}

func dial(ctx context.Context, ep *fabric.Endpoint, addr string) (*client, error) {
	peer, err := ep.Connect(ctx, addr+"/"+service, nil)
	if err != nil {
		return nil, err
	}
	table, err := rma.ParseKey(peer.Hello())
	if err != nil || table.Len() < slotSize {
		return nil, errors.Join(fmt.Errorf("%v gave no key of a table", peer), err, peer.Close())
	}
	return &client{ep, peer, table}, nil
}

// get takes one round trip, unless its read crosses a set of the same slot.
func (c *client) get(ctx context.Context, key string) (string, error) {
	for s := new(slot); ; {
		if err := c.server.Read(ctx, c.table, offsetOf(key, c.table.Len()), s[:]); err != nil {
			return "", err
		}
		switch found, value, whole := s.unpack(); {
		case !whole:
		case found != key || key == "":
			return "", errMiss
		default:
			return value, nil
		}
	}
}

// set returns once gets find the value. Another key may evict it at any time.
func (c *client) set(ctx context.Context, key, value string) error {
	if key == "" || len(key)+len(value) > maxEntry {
		return fmt.Errorf("a key has at least 1 byte, and with its value at most %d", maxEntry)
	}
	entry := pack(key, value)
	if err := c.server.Send(ctx, 0, entry[:]); err != nil {
		return err
	}
	_, err := c.ep.Recv(ctx, fabric.Match{From: c.server}, nil)
	return err
}
