package rpc_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/rpc"
)

func Example() {
	ctx := context.Background()
	ep, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	if err != nil {
		log.Fatal(err)
	}
	server, err := rpc.NewServer(ep, "greeter")
	if err != nil {
		log.Fatal(err)
	}
	server.Handle("greet", func(_ context.Context, _ *fabric.Peer, request, reply []byte) ([]byte, error) {
		return fmt.Appendf(reply, "hello, %s", request), nil
	})
	go func() { log.Print(server.Serve(ctx)) }()

	client := rpc.NewClient(ep, ep.Addr(), "greeter")
	reply, err := client.Call(ctx, "greet", []byte("world"), nil)
	fmt.Println(string(reply), err)
	ep.Close()
	// Output: hello, world <nil>
}
