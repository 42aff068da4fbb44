package networks

import (
	"context"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// BenchmarkExchange is a round trip over AF_XDP in which one goroutine plays both
// sides. Nobody spins, so a profile shows the work alone.
func BenchmarkExchange(b *testing.B) {
	near, far := upAll(b, labtest.Pair(b, lab.LinkOptions{}))
	listener := open(b, far.Namespace, fabric.Config{Backend: "xdp", Listen: ":7640"})
	dialer := open(b, near.Namespace, fabric.Config{Backend: "xdp"})
	there, err := dialer.Connect(bounded(b), far.IPv4.String(), nil)
	labtest.Must(b, err)
	back, err := listener.Accept(bounded(b))
	labtest.Must(b, err)

	ctx, buf := context.Background(), make([]byte, 64)
	pass := func(p *fabric.Peer, to *fabric.Endpoint) {
		err := p.Send(ctx, 1, buf)
		if err == nil {
			_, err = to.Recv(ctx, fabric.Match{Tag: 1}, buf)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
	for b.Loop() {
		pass(there, listener)
		pass(back, dialer)
	}
}
