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
	wantUDP(t, exercise(t, "", "auto", "10.77.107.2"), "xfab up tagged")
	up(t, "tagged", "--group=65534")
	wantRing(t, "10.77.107.2", "is a vlan")
}

func TestBond(t *testing.T) {
	needNetwork(t, "e1000")
	runBoth(t, "ip link add bonded type bond mode active-backup; ip link set e1000 down; ip link set e1000 master bonded; ip link set bonded up")
	t.Cleanup(func() { runBoth(t, "ip link delete bonded; ip link set e1000 up") })
	for i, m := range both {
		m.run(t, "ip address add 10.77.109.%d/24 dev bonded", i+1)
	}
	near.refuses(t, "xfab up e1000", "a port of the bond", "xfab up bonded")
	up(t, "bonded", "--group=65534")
	far.start(t, nobody+benchCommand)
	wantRing(t, "10.77.109.2", "is a bond")
}

// wantRing checks that a user without privileges receives by a ring, and is told why.
func wantRing(t *testing.T, host, why string) {
	t.Helper()
	// A dialer asks for its ring once it has a route, and a starved emulator may take seconds over that.
	for seconds := 1; ; seconds *= 2 {
		r := measure(t, nobody+benchCommand+" %s --op send --test lat --size 1200 --duration %ds", host, seconds)[0]
		if r.Path == "ring" {
			wantWords(t, r.PathDetail, why)
			return
		}
		if seconds == 16 {
			t.Fatalf("the path is %s, with %d packets by the ring", r.PathDetail, r.PacketsRing)
		}
	}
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
	up(t, "virtio", "--group=65534")
	if strings.HasPrefix(near.run(t, "uname -r"), "6.1.") {
		far.start(t, benchCommand)
		wantRing(t, farAddress["virtio"], "MTU too large")
		return
	}
	serveAndExercise(t, farAddress["virtio"])
	wantMode(t, agent.Native)
}

// Linux 6.1 has no tcx, so there the agent adds a qdisc and a filter, which nothing ties to its process.
func TestKilledAgentInTCMode(t *testing.T) {
	needNetwork(t, "virtio")
	const show = "tc qdisc show dev virtio; tc filter show dev virtio ingress"
	before := near.run(t, show)
	near.run(t, "xfab up virtio --mode tc")
	if filtered := strings.Contains(near.run(t, show), "xfab"); filtered == agent.KernelAtLeast(6, 6) {
		t.Errorf("with the agent, the interface has\n%s", near.run(t, show))
	}
	near.run(t, "kill -KILL %d", near.status(t).PID)
	for deadline := time.Now().Add(time.Minute); near.run(t, show) != before; {
		if time.Now().After(deadline) {
			t.Fatalf("the interface had\n%s and now has\n%s", before, near.run(t, show))
		}
	}
}

func TestUnprivileged(t *testing.T) {
	up(t, "virtio", "--xdp-group=65534")
	far.start(t, nobody+benchCommand+" --backend xdp")
	wantXDP(t, exercise(t, nobody, "xdp", farAddress["virtio"]))
	const outsider = "setpriv --reuid=65533 --regid=65533 --clear-groups "
	wantUDP(t, exercise(t, outsider, "auto", farAddress["virtio"]), "group")
}
