package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

const (
	pumpWindow  = 8
	longestEcho = 100 << 10
	pumpSecret  = "a secret of the test, which status must not show"
	pumpHello   = "a hello of the test"
)

func openLikeAnApplication(cfg fabric.Config) (*fabric.Endpoint, error) {
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 8 << 20, Max: 8 << 20}); err != nil && !errors.Is(err, unix.EPERM) {
		return nil, err
	}
	cfg.Secret, cfg.PeerTimeout, cfg.Spin = []byte(pumpSecret), hangTimeout, -1
	return fabric.Open(cfg)
}

// echoRole prints its address, gives each peer the key of a counter, and returns every message.
func echoRole([]string) error {
	key := make(chan []byte, 1)
	e, err := openLikeAnApplication(fabric.Config{Listen: ":7640", Admit: func(*fabric.Peer) ([]byte, error) {
		k := <-key
		key <- k
		return k, nil
	}})
	if err != nil {
		return err
	}
	counter, err := e.Alloc(8, rma.Atomic)
	if err != nil {
		return err
	}
	text, err := counter.Key().MarshalText()
	if err != nil {
		return err
	}
	key <- text
	fmt.Println(e.Addr())
	for buf := make([]byte, longestEcho); ; {
		m, err := e.Recv(context.Background(), fabric.Match{Ignore: fabric.AnyTag}, buf)
		if err == nil {
			err = m.From.Send(context.Background(), m.Tag, buf[:m.Len])
		}
		if err != nil {
			return err
		}
	}
}

// pumpRole keeps checked traffic going to an echo. For each line of input, "xdp",
// "ring", "shm" or "udp", it prints its path once that link alone has carried a whole round.
func pumpRole(args []string) error {
	ctx := context.Background()
	e, err := openLikeAnApplication(fabric.Config{Backend: args[1]})
	if err != nil {
		return err
	}
	peer, err := e.Connect(ctx, args[0], []byte(pumpHello))
	if err != nil {
		return err
	}
	var key rma.Key
	if err := key.UnmarshalText(peer.Hello()); err != nil {
		return err
	}
	orders := make(chan string)
	go func() {
		for in := bufio.NewScanner(os.Stdin); in.Scan(); {
			orders <- in.Text()
		}
	}()
	wanted := ""
	for round := uint64(0); ; round++ {
		before := peer.Stats().Traffic
		if err := pumpRound(ctx, e, peer, key, round); err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
		after, path := peer.Stats().Traffic, peer.Path()
		sent, received := after.SentXDP > before.SentXDP, after.ReceivedXDP > before.ReceivedXDP
		if wanted == "xdp" && sent && received || wanted != "xdp" && !sent && !received && path.Send == wanted && path.Receive == wanted ||
			wanted == "ring" && after.ReceivedRing > before.ReceivedRing {
			fmt.Println(path)
			wanted = ""
		}
		select {
		case wanted = <-orders:
		default:
		}
	}
}

// pumpRound fails unless its messages come back once, whole and in order, and its fetch-add counts once.
func pumpRound(ctx context.Context, e *fabric.Endpoint, peer *fabric.Peer, key rma.Key, round uint64) error {
	message := func(i uint64) []byte {
		size := 8 << i
		if i == pumpWindow-1 {
			size = longestEcho
		}
		return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, round*pumpWindow+i), size/8)
	}
	for i := range uint64(pumpWindow) {
		if err := peer.Send(ctx, 0, message(i)); err != nil {
			return err
		}
	}
	if old, err := peer.FetchAdd(ctx, key, 0, 1); err != nil || old != round {
		return errors.Join(err, fmt.Errorf("the counter held %d", old))
	}
	buf := make([]byte, longestEcho)
	for i := range uint64(pumpWindow) {
		if m, err := e.Recv(ctx, fabric.Match{From: peer}, buf); err != nil || !bytes.Equal(buf[:m.Len], message(i)) {
			return errors.Join(err, fmt.Errorf("message %d came back as %.16x", i, buf[:m.Len]))
		}
	}
	return nil
}

func startEcho(t *testing.T, h *lab.Host, opt lab.StartOptions) (addr string) {
	t.Helper()
	return labtest.Spawn(t, h.Namespace, opt, "echo").ReadLine()
}

type pump struct{ *labtest.Child }

func startPump(t *testing.T, h *lab.Host, opt lab.StartOptions, addr string) pump {
	t.Helper()
	return pump{labtest.Spawn(t, h.Namespace, opt, "pump", addr, "auto")}
}

func (p pump) await(link string) (path string) {
	p.WriteLine(link)
	return p.ReadLine()
}

func TestLiveSessionsFollowTheAgentsAndLoseNothing(t *testing.T) {
	for _, mode := range []string{"generic", "native"} {
		t.Run(mode, func(t *testing.T) {
			near, far := newPair(t, lab.LinkOptions{Queues: 2})
			up := func(h *lab.Host) *lab.Job {
				return startXfab(t, h.Namespace, asRoot, "up", lab.Interface, "--foreground", "--mode", mode, "--xdp-group", memberGroup)
			}
			p := startPump(t, near, asMember, startEcho(t, far, asMember))
			if path := p.await("udp"); !strings.Contains(path, "xfab up lab0") {
				t.Errorf("with no agent the path is %q", path)
			}
			for range 2 {
				nearAgent, farAgent := up(near), up(far)
				p.await("xdp")
				nearAgent.Kill()
				p.await("udp")
				up(near)
				p.await("xdp")
				farAgent.Kill()
				runXfab(t, near.Namespace, asRoot, "down", lab.Interface).says(t, exitDone, "go on by kernel UDP")
				p.await("udp")
			}
		})
	}
}

func TestUpTakesOverFromAnEndpointThatAttachedItself(t *testing.T) {
	near, far := newPair(t, lab.LinkOptions{})
	p := pump{labtest.Spawn(t, near.Namespace, asRoot, "pump", startEcho(t, far, asRoot), "xdp")}
	p.await("xdp")
	runXfab(t, near.Namespace, asRoot, "down", lab.Interface).complains(t, exitFailed, fmt.Sprint("process ", p.Pid()))
	upInBackground(t, near).says(t, exitDone, "lab0 is up:")
	p.await("xdp")
	if s := statusOf(t, near, asRoot).Interfaces[0]; s.Embedded || s.Packets.Redirected == 0 {
		t.Errorf("%+v", s)
	}
}

func TestOutsiderGetsKernelUDPAndAWaiterGetsTheFreedQueue(t *testing.T) {
	t.Parallel()
	hosts := labtest.Bridged(t, 4, lab.LinkOptions{}).Hosts
	near := hosts[0]
	upInBackground(t, near, "--xdp-group", memberGroup).says(t, exitDone)
	outsider := startPump(t, near, asOutsider, startEcho(t, hosts[1], asRoot))
	awaitReason(t, outsider, "not in the group 61100")
	outsider.Kill()

	first := startPump(t, near, asMember, startEcho(t, hosts[2], asRoot))
	first.await("xdp")
	second := startPump(t, near, asMember, startEcho(t, hosts[3], asRoot))
	if path := second.await("ring"); !strings.Contains(path, "hold every queue") {
		t.Errorf("the path is %q", path)
	}
	first.Kill()
	second.await("xdp")
}

// awaitReason allows for the moment in which the agent has yet to answer.
func awaitReason(t *testing.T, p pump, reason string) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); ; {
		if path := p.await("udp"); strings.Contains(path, reason) {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("the path is %q, want %q", path, reason)
		}
	}
}
