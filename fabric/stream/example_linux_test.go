package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
)

// An HTTP server and its client change only in how they listen and dial.
func Example() {
	ep, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0"})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := stream.Listen(ep, "http")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over xfab")
	})}
	go func() { _ = server.Serve(listener) }()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			return stream.Dial(ctx, ep, addr+"/http")
		},
	}}
	resp, err := client.Get("http://" + ep.Addr())
	if err != nil {
		log.Fatal(err)
	}
	body, err := io.ReadAll(resp.Body)
	fmt.Println(string(body), err)

	resp.Body.Close()
	server.Close()
	ep.Close()
	// Output: hello over xfab <nil>
}
