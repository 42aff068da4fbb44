package networks

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// serveRole echoes on one queue until its input ends. It prints its address, and
// then its path to its first peer for each line of input.
func serveRole([]string) error {
	e, err := fabric.Open(fabric.Config{Listen: ":0", PeerTimeout: hangTimeout / 2, Options: map[string]string{"queues": "1"}})
	if err != nil {
		return err
	}
	go serve(e)
	fmt.Println(e.Addr())
	for {
		if _, err := io.ReadFull(os.Stdin, make([]byte, 1)); err != nil {
			return e.Close()
		}
		fmt.Println(e.Peers()[0].Path())
	}
}

// The router picks a flow's queue by its hash, as a network card does.
func TestSeveralQueues(t *testing.T) {
	t.Parallel()
	nw := labtest.Routed(t, 2, lab.LinkOptions{Queues: 8})
	a, b := nw.Hosts[0], nw.Hosts[1]
	// In generic mode a veth shows every frame on its first queue.
	upAs(t, a.Namespace, agent.Config{Interface: lab.Interface, Mode: agent.Native})
	server(t, b.Namespace, "auto")
	for port := 20000; port < 20050; port++ {
		cfg := fabric.Config{Listen: fmt.Sprint(":", port), Options: map[string]string{"queues": "1"}}
		c := connect(t, open(t, a.Namespace, cfg), at(b.IPv4))
		c.expect(want{send: "xdp"})
		path := c.Path()
		labtest.Must(t, c.endpoint.Close())
		if path.Receive == "udp" {
			t.Fatalf("the path is %q", path)
		}
		if path.Receive == "ring" && strings.Contains(path.Why, "1 of the 8 queues") {
			// This flow misses the first queue, and an endpoint that takes them all gets it.
			cfg.Options = nil
			connect(t, open(t, a.Namespace, cfg), at(b.IPv4)).expect(fast)
			return
		}
	}
	t.Fatal("every flow came on the first queue")
}

func TestSeveralProcessesShareAnInterface(t *testing.T) {
	t.Parallel()
	a, b := upAll(t, labtest.Pair(t, lab.LinkOptions{Queues: 2}))
	e := open(t, a.Namespace, fabric.Config{})
	var children []*labtest.Child
	var clients []*client
	for range 3 {
		child := labtest.Spawn(t, b.Namespace, lab.StartOptions{}, "serve")
		children, clients = append(children, child), append(clients, connect(t, e, child.ReadLine()))
	}
	// We send on queue 0, which the first has. The second has queue 1, and the third none.
	awaitChild := func(i int, links, why string) {
		t.Helper()
		for deadline := time.Now().Add(hangTimeout); ; {
			labtest.Must(t, clients[i].round())
			children[i].WriteLine("")
			path := children[i].ReadLine()
			if strings.HasPrefix(path, links) && strings.Contains(path, why) {
				return
			}
			if time.Now().After(deadline) {
				t.Fatalf("process %d has the path %q; want %q because of %q", i, path, links, why)
			}
		}
	}
	awaitChild(0, "xdp on lab0", "")
	awaitChild(1, "xdp out, ring in", "1 of the 2 queues")
	awaitChild(2, "udp out, ring in on lab0", "every queue")
	children[0].Kill()
	awaitChild(2, "xdp on lab0", "")
	labtest.Must(t, clients[1].round())
	for _, c := range clients[1:] {
		labtest.Must(t, c.Close())
	}
}

func TestQuickSuccession(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"auto", "xdp"} {
		nw := labtest.Pair(t, lab.LinkOptions{})
		a, b := nw.Hosts[0], nw.Hosts[1]
		if backend == "auto" {
			upAll(t, nw)
		}
		for range 5 {
			listener := server(t, b.Namespace, backend)
			c := dial(t, a.Namespace, backend, b.IPv4)
			c.expect(fast)
			labtest.Must(t, c.endpoint.Close())
			labtest.Must(t, listener.Close())
		}
	}
}
