package guest

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func serveAndExercise(t *testing.T, host string) {
	t.Helper()
	far.start(t, benchCommand+" --backend xdp")
	wantXDP(t, exercise(t, "", "xdp", host))
}

func TestNativeXDP(t *testing.T) {
	up(t, "virtio")
	serveAndExercise(t, farAddress["virtio"])
	wantMode(t, agent.Native)
	// A real kernel checks what veth lets pass, such as checksums.
	wantUDP(t, exercise(t, "", "udp", farAddress["virtio"]), "")
}

func TestSeveralQueues(t *testing.T) {
	needNetwork(t, "queues")
	for _, m := range both {
		m.run(t, "ethtool -L queues combined 3")
	}
	up(t, "queues")
	serveAndExercise(t, farAddress["queues"])

	// The hypervisor picks the queue of a new flow by its hash.
	redirected := regexp.MustCompile(`(?m)rx_?(queue_)?\d+_xdp_redirects: [1-9]`)
	for flows := 0; len(redirected.FindAllString(far.run(t, "ethtool -S queues"), -1)) < 3; flows++ {
		if flows == 64 {
			t.Fatalf("after %d flows, some queue has redirected nothing:\n%s", flows, far.run(t, "ethtool -S queues"))
		}
		ep, err := fabric.Open(fabric.Config{Backend: "udp", PeerTimeout: time.Minute})
		labtest.Must(t, err)
		_, err = ep.Connect(t.Context(), farAddress["queues"], []byte(bench.Greeting))
		labtest.Must(t, err)
		labtest.Must(t, ep.Close())
	}
	if status := far.status(t); len(status.Owners) != status.Queues {
		t.Errorf("the server holds the queues %+v, want all %d", status.Owners, status.Queues)
	}
}

// Tagged frames must pass the program below, and the path must say why it is the slow one.
func TestVLAN(t *testing.T) {
	needNetwork(t, "virtio")
	for i, m := range both {
		m.run(t, "ip link add tagged link virtio up type vlan id 7; ip address add 10.77.107.%d/24 dev tagged", i+1)
		m.undo(t, "ip link delete tagged")
	}
	up(t, "virtio")
	far.start(t, benchCommand)
	wantUDP(t, exercise(t, "", "auto", "10.77.107.2"), "is a vlan")
}

// AF_XDP skips its own host's qdisc, so the second guest routes to a server behind it.
func TestDelayAndReordering(t *testing.T) {
	needNetwork(t, "virtio")
	const delay, netem = 5000, "root netem delay 10ms 5ms" // the least, in µs; the jitter reorders
	far.run(t, `ip netns add behind
		ip link add front up type veth peer back netns behind
		ip address add 10.77.108.1/24 dev front
		ip -n behind address add 10.77.108.2/24 dev back
		ip -n behind link set back up
		ip -n behind route add default via 10.77.108.1
		echo 1 >/proc/sys/net/ipv4/ip_forward
		tc qdisc add dev front %s reorder 25%%
		tc qdisc add dev virtio %[1]s`, netem)
	far.undo(t, "tc qdisc delete dev virtio root; ip link delete front; ip netns delete behind")
	near.run(t, "ip route add 10.77.108.0/24 via %s", farAddress["virtio"])
	near.undo(t, "ip route delete 10.77.108.0/24")

	far.start(t, "ip netns exec behind "+benchCommand+" --backend xdp --device back")
	// Jitter has a keepalive repeated now and then, which would outweigh a shorter run.
	wantXDP(t, measure(t, benchCommand+" --backend xdp 10.77.108.2 --test bw --size 64,20k --count 48 --window 4"))
	for _, r := range measure(t, benchCommand+" --backend xdp 10.77.108.2 --test lat --op read --count 10") {
		if r.P50 < delay {
			t.Errorf("a read took %v µs, so it did not pass the delay", r.P50)
		}
	}
}

func TestNICWithoutNativeXDP(t *testing.T) {
	needNetwork(t, "e1000")
	near.refuses(t, "xfab up e1000 --mode native", "e1000", "--mode generic")
	up(t, "e1000")
	serveAndExercise(t, farAddress["e1000"])
	wantMode(t, agent.Generic, "refuses native XDP")
}

func TestRefusedAttach(t *testing.T) {
	needNetwork(t, "refusing")
	near.refuses(t, "xfab up refusing --mode native", "host is implementing", "ctrl_guest_offloads=on")
	up(t, "refusing")
	serveAndExercise(t, farAddress["refusing"])
	wantMode(t, agent.Generic, "host is implementing")
}

// Linux 6.1 refuses native mode at this MTU, and has no frames of several buffers.
func TestJumboFrames(t *testing.T) {
	needNetwork(t, "virtio")
	for _, m := range both {
		m.run(t, "ip link set virtio mtu 9000")
		m.undo(t, "ip link set virtio mtu 1500")
	}
	up(t, "virtio")
	serveAndExercise(t, farAddress["virtio"])
	if strings.HasPrefix(near.run(t, "uname -r"), "6.1.") {
		wantMode(t, agent.Generic, "MTU too large", "mtu 1500")
	} else {
		wantMode(t, agent.Native)
	}
}

func TestUnprivileged(t *testing.T) {
	up(t, "virtio", "--group=65534")
	far.start(t, nobody+benchCommand+" --backend xdp")
	wantXDP(t, exercise(t, nobody, "xdp", farAddress["virtio"]))
	const outsider = "setpriv --reuid=65533 --regid=65533 --clear-groups "
	wantUDP(t, exercise(t, outsider, "auto", farAddress["virtio"]), "group")
}
