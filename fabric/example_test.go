//go:build linux

package fabric_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// connected returns a server and a client's peer for it. In a real program they
// are in different processes.
func connected(ctx context.Context) (server, client *fabric.Endpoint, toServer *fabric.Peer) {
	server, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	check(err)
	client, err = fabric.Open(fabric.Config{})
	check(err)
	toServer, err = client.Connect(ctx, server.Addr(), nil)
	check(err)
	return server, client, toServer
}

// A server answers whoever writes to it, through the Peer in the message.
func Example() {
	ctx := context.Background()
	server, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	check(err)
	defer server.Close()
	go func() {
		buf := make([]byte, 1024)
		m, err := server.Recv(ctx, fabric.Match{Ignore: fabric.AnyTag}, buf)
		check(err)
		check(m.From.Send(ctx, m.Tag, append([]byte("you said "), buf[:m.Len]...)))
	}()

	client, err := fabric.Open(fabric.Config{})
	check(err)
	defer client.Close()
	peer, err := client.Connect(ctx, server.Addr(), nil)
	check(err)
	check(peer.Send(ctx, 7, []byte("hello")))
	reply := make([]byte, 1024)
	m, err := client.Recv(ctx, fabric.Match{From: peer, Tag: 7}, reply)
	check(err)
	fmt.Printf("%s\n", reply[:m.Len])
	// Output: you said hello
}

// Admit turns dialers away with a reason, or hands them a key.
func ExampleConfig_admit() {
	ctx := context.Background()
	root, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	check(err)
	defer root.Close()
	counter, err := root.Alloc(8, rma.Atomic)
	check(err)
	tickets, err := root.Service("tickets", func(p *fabric.Peer) ([]byte, error) {
		if string(p.Hello()) != "v2" {
			return nil, errors.New("only v2 is served")
		}
		return counter.Key().MarshalBinary()
	})
	check(err)

	client, err := fabric.Open(fabric.Config{})
	check(err)
	defer client.Close()
	_, err = client.Connect(ctx, tickets.Addr(), []byte("v1"))
	fmt.Println(errors.Is(err, fabric.ErrRejected), errors.Unwrap(err))

	peer, err := client.Connect(ctx, tickets.Addr(), []byte("v2"))
	check(err)
	var key rma.Key
	check(key.UnmarshalBinary(peer.Hello()))
	for range 2 {
		ticket, err := peer.FetchAdd(ctx, key, 0, 1)
		check(err)
		fmt.Println("ticket", ticket)
	}
	// Output:
	// true rejected by the listener: only v2 is served
	// ticket 0
	// ticket 1
}

func ExamplePeer_WriteNotify() {
	ctx := context.Background()
	server, client, peer := connected(ctx)
	defer server.Close()
	defer client.Close()
	region, err := server.Register(make([]byte, 5), rma.Read|rma.Write)
	check(err)
	defer region.Close()

	// The message tells the owner that the bytes are there.
	check(peer.WriteNotify(ctx, region.Key(), 0, []byte("fresh"), 1, nil))
	_, err = server.Recv(ctx, fabric.Match{Tag: 1}, nil)
	check(err)
	fmt.Printf("%s\n", region.Bytes())

	// A mistake fails one operation, and the peer stays usable.
	buf := make([]byte, 3)
	fmt.Println(errors.Is(peer.Read(ctx, region.Key(), 4, buf), rma.ErrRange))
	check(peer.Read(ctx, region.Key(), 1, buf))
	fmt.Printf("%s\n", buf)
	// Output:
	// fresh
	// true
	// res
}

// Claim tells the length, so that the buffer can be made to measure.
func ExampleEndpoint_Claim() {
	ctx := context.Background()
	server, client, peer := connected(ctx)
	defer server.Close()
	defer client.Close()
	check(peer.Send(ctx, 3, make([]byte, 5000)))

	m, err := server.Claim(ctx, fabric.Match{Ignore: fabric.AnyTag})
	check(err)
	buf := make([]byte, m.Len)
	_, err = server.Recv(ctx, m.Match(), buf)
	check(err)
	fmt.Println(m.Tag, len(buf))
	// Output: 3 5000
}

// A batch shares packets. The fence keeps the read behind both writes.
func ExampleQueue() {
	ctx := context.Background()
	server, client, peer := connected(ctx)
	defer server.Close()
	defer client.Close()
	region, err := server.Alloc(8, rma.Read|rma.Write)
	check(err)
	key, buf := region.Key(), make([]byte, 8)

	q := client.NewQueue()
	defer q.Close()
	q.Post(
		fabric.Op{Kind: fabric.OpWrite, Peer: peer, Key: key, Offset: 0, Buf: []byte("left")},
		fabric.Op{Kind: fabric.OpWrite, Peer: peer, Key: key, Offset: 4, Buf: []byte("over")},
		fabric.Op{Kind: fabric.OpRead, Peer: peer, Key: key, Buf: buf, Fence: true},
	)
	done := make([]fabric.Completion, 16)
	for left := 3; left > 0; {
		n, err := q.Wait(ctx, done)
		check(err)
		for _, c := range done[:n] {
			check(c.Err)
		}
		left -= n
	}
	fmt.Printf("%s\n", buf)
	// Output: leftover
}
