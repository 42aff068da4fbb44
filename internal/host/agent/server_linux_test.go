package agent

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestDownDetachesAndEndsLeases(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	a := s.start(Config{})
	if got := a.Status(); got.Mode != Generic || !strings.Contains(got.Why, "veth") || got.Cost == "" {
		t.Errorf("auto on veth: %+v", got)
	}
	fd := s.bind("[::]:7640")
	l := s.claim(Request{Socket: fd})
	if _, err := s.tryStart(Config{}); !errors.As(err, new(*RunningError)) {
		t.Fatalf("a second agent: %v", err)
	}
	s.wantByXDP(l, s.host.IPv4, 7640, "undisturbed")
	wantError(t, s.peer.Do(func() error { _, err := Query(s.ifindex); return err }), ErrNoAgent)

	_, err := inHost(s, func() (Status, error) { return Down(s.ifindex) })
	must(t, err)
	if id := s.programID(); id != 0 {
		t.Errorf("program %d is still attached", id)
	}
	s.await("the lease ends", l.Gone())
	must(t, a.Err())
	s.wantByKernel(fd, s.host.IPv4, 7640, "after")
}

func TestKilledAgentLeavesTheInterfaceToTheKernelAndTheNext(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	a := labtest.Spawn(t, s.host.Namespace, lab.StartOptions{}, "agent")
	a.ReadLine()
	fd := s.bind("[::]:7640")
	l := s.claim(Request{Socket: fd})
	a.Kill()
	s.await("the lease ends", l.Gone())
	s.wantByKernel(fd, s.host.IPv4, 7640, "between")
	must(t, l.Close())
	s.start(Config{})
	s.wantByXDP(s.claim(Request{Socket: fd}), s.host.IPv4, 7640, "again")
}

func TestAttachLastsAsLongAsTheLease(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 2})
	s.client(as(alice), "denied: attaching an XDP program needs root", "7642", "0", "attach")
	first := s.claim(Request{Socket: s.bind("[::]:7640"), Queues: 1, Attach: true})
	req := Request{Socket: s.bind("[::]:7641"), Attach: true}
	second := s.claim(req)
	_, err := inHost(s, func() (Status, error) { return Down(s.ifindex) })
	wantError(t, err, ErrBusy, "stop that process")

	must(t, first.Close())
	s.await("the second lease ends", second.Gone())
	must(t, second.Close())
	second = s.claim(req)
	s.wantByXDP(second, s.host.IPv6, 7641, "attached again")
	must(t, second.Close())
	if id := s.programID(); id != 0 {
		t.Errorf("program %d is still attached", id)
	}
}

func TestWhoAttachesGetsTheQueue(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	own, rival := Request{Socket: s.bind("[::]:7640"), Attach: true}, Request{Socket: s.bind("[::]:7641")}
	watcher, outcome := s.watch(), make(chan error)
	go func() {
		<-watcher.C
		_, err := s.tryClaim(rival)
		outcome <- err
	}()
	s.claim(own)
	wantError(t, <-outcome, ErrBusy, "every queue")
}

func TestAgentTakesOverFromAnEndpoint(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	req := Request{Socket: s.bind("[::]:7640"), Attach: true}
	l := s.claim(req)
	var endpoint sync.WaitGroup
	var err error
	endpoint.Go(func() {
		<-l.Gone()
		if err = l.Close(); err == nil {
			l, err = s.tryClaim(req)
		}
	})
	a := s.start(Config{})
	endpoint.Wait()
	must(t, err)
	must(t, s.host.Do(func() error { return leaseFlows(s.ifindex, req.Socket, s.peer.IPv4, s.host.IPv4) }))
	s.wantByXDP(l, s.host.IPv4, 7640, "handed over")
	if got := a.Status().Packets.Redirected; got != 1 {
		t.Errorf("the new agent redirected %d packets", got)
	}
}

func TestOfAgentsStartedTogetherOneWins(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	errs := make([]error, 3)
	var all sync.WaitGroup
	for i := range errs {
		all.Go(func() { _, errs[i] = s.tryStart(Config{Mode: []string{Auto, TC, TC}[i]}) })
	}
	all.Wait()
	winners := 0
	for _, err := range errs {
		if err == nil {
			winners++
		} else if !errors.As(err, new(*RunningError)) {
			t.Error(err)
		}
	}
	if winners != 1 {
		t.Errorf("%d agents started", winners)
	}
}

func TestForeignProgramIsNamedAndLeftAlone(t *testing.T) {
	for _, mode := range []link.XDPAttachFlags{link.XDPGenericMode, link.XDPDriverMode} {
		t.Run(fmt.Sprint(mode), func(t *testing.T) {
			s := newSite(t, lab.LinkOptions{})
			program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
				Name: "balancer", Type: ebpf.XDP, AttachType: ebpf.AttachXDP, License: "MIT",
				Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()},
			})
			must(t, err)
			defer program.Close()
			foreign, err := inHost(s, func() (link.Link, error) {
				return link.AttachXDP(link.XDPOptions{Program: program, Interface: s.ifindex, Flags: mode})
			})
			must(t, err)
			defer foreign.Close()
			id := s.programID()
			_, err = s.tryStart(Config{Mode: Generic})
			wantError(t, err, ErrBusy, `"balancer"`, fmt.Sprint(id), "--mode tc")
			if got := s.start(Config{}).Status(); got.Mode != TC || !strings.Contains(got.Why, `"balancer"`) {
				t.Errorf("auto beside it: %+v", got)
			}
			if s.programID() != id {
				t.Error("the program was replaced")
			}
		})
	}
}

func TestRefusalCarriesTheKernelsWordsAndAFix(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	must(t, s.host.Netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "vx0"}, VxlanId: 1}))
	start := func(iface, mode string) (*Agent, error) {
		return inHost(s, func() (*Agent, error) { return Start(Config{Interface: iface, Mode: mode}) })
	}
	const words = "does not support XDP in native mode"
	_, err := start("vx0", Native)
	wantError(t, err, ErrUnsupported, words, "--mode generic")
	a, err := start("vx0", Auto)
	must(t, err)
	defer a.Close()
	if got := a.Status(); got.Mode != Generic || !strings.Contains(got.Why, words) {
		t.Errorf("auto on a VXLAN: %+v", got)
	}

	_, err = start("lo", Auto)
	wantError(t, err, ErrUnsupported, "not an Ethernet interface")
	_, err = start("lab9", Auto)
	wantError(t, err, nil, `no interface "lab9"`, "lab0")
}

func TestAgentEndsWithItsInterface(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	a := s.start(Config{})
	l := s.claim(Request{Socket: s.bind("[::]:7640")})
	must(t, s.host.Netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: s.ifindex}}))
	s.await("the agent ends", a.Done())
	wantError(t, a.Err(), nil, "lab0 is gone")
	s.await("the lease ends", l.Gone())
}

func TestBadRequestsAreRefusedAndLeakNothing(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	var pipe [2]int
	must(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK))
	defer unix.Close(pipe[0])
	for _, c := range []struct {
		message any
		fds     int
	}{
		{"not a request", 1},
		{request{Version: protocolVersion + 1, Op: opClaim}, 1},
		{request{Version: protocolVersion, Op: "dance"}, 2},
		{request{Version: protocolVersion, Op: opClaim}, 0},
		{request{Version: protocolVersion, Op: opClaim}, 1},
		{request{Version: protocolVersion, Op: opClaim}, 20},
	} {
		must(t, s.host.Do(func() error {
			return ask(s.ifindex, func(conn *unixsock.Conn) error {
				defer conn.Close()
				fds := make([]int, c.fds)
				for i := range fds {
					fds[i] = pipe[1]
				}
				err := conn.Send(c.message, fds...)
				var r reply
				if conn.ReceivePlain(&r) == nil && r.Error == "" {
					t.Errorf("%v was answered with %+v", c, r)
				}
				return err
			})
		}))
	}
	must(t, unix.Close(pipe[1]))
	s.eventually("the agent closes what it was sent", func() bool {
		n, err := unix.Read(pipe[0], make([]byte, 1))
		return n == 0 && err == nil
	})
	s.claim(Request{Socket: s.bind("[::]:7640")})
}
