package agent

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/xsk"
)

func TestClaimedPacketsTakeAFXDPUntilClose(t *testing.T) {
	for _, cfg := range []Config{{Mode: Generic}, {Mode: Native}, {Mode: Generic, mapFirst: true}} {
		t.Run(fmt.Sprint(cfg.Mode, ",mapFirst=", cfg.mapFirst), func(t *testing.T) {
			s := newSite(t, lab.LinkOptions{Queues: 3})
			a := s.start(cfg)
			fd, other := s.bind("[::]:7640"), s.bind("[::]:7641")
			l := s.claim(Request{Socket: fd})
			if len(l.Sockets) != 3 || l.Queues != 3 || l.Mode != cfg.Mode {
				t.Fatalf("%d sockets of %d queues in mode %s", len(l.Sockets), l.Queues, l.Mode)
			}
			for i := range 10 {
				s.wantByXDP(l, s.host.IPv4, 7640, fmt.Sprint("four ", i))
				s.wantByXDP(l, s.host.IPv6, 7640, fmt.Sprint("six ", i))
			}
			s.wantByKernel(other, s.host.IPv4, 7641, "another's")
			if got := a.Status(); got.Packets.Redirected != 20 || got.Packets.Unclaimed != 1 || len(got.Owners) != 3 {
				t.Errorf("status: %+v", got)
			}
			must(t, l.Close())
			s.wantByKernel(fd, s.host.IPv4, 7640, "after")
		})
	}
}

func TestPortAndQueueAreFreeAsSoonAsCloseReturns(t *testing.T) {
	s := newLoneSite(t, lab.LinkOptions{})
	s.start(Config{})
	for i := range 10 {
		fd, err := inHost(s, func() (int, error) { return bindUDP(netip.MustParseAddrPort("[::]:7640")) })
		must(t, err)
		l := s.claim(Request{Socket: fd})
		s.wantByXDP(l, s.host.IPv4, 7640, fmt.Sprint(i))
		must(t, l.Close())
		must(t, unix.Close(fd))
	}
}

func TestManyQueuesChangeHandsWhole(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 32})
	s.start(Config{})
	fd := s.bind("[::]:7640")
	for range 2 {
		l := s.claim(Request{Socket: fd})
		if len(l.Sockets) != 32 {
			t.Fatalf("%d sockets", len(l.Sockets))
		}
		s.wantByXDP(l, s.host.IPv4, 7640, "on one of them")
		must(t, l.Close())
	}
}

func TestGroupMemberNeedsNoPrivilege(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 2})
	s.start(Config{XDPGroup: strconv.Itoa(group)})
	s.client(as(bob), "denied: user 61002 is not in the group 61100", "7641", "0")

	manyGroups := []uint32{group}
	for gid := range uint32(100) {
		manyGroups = append(manyGroups, 1000+gid)
	}
	// Its two sockets lock 12 MiB, far over its limit.
	c := s.client(as(alice, manyGroups...), "sockets: 2", "7640", "0")
	c.WriteLine(fmt.Sprint("lease\n", s.peer.IPv4, " ", s.host.IPv4))
	if got := c.ReadLine(); got != "<nil>" {
		t.Fatalf("the member's session table: %s", got)
	}
	s.send(s.host.IPv4, 7640, "for alice")
	c.WriteLine("receive")
	if got := c.ReadLine(); got != "for alice" {
		t.Errorf("the member got %q", got)
	}
	c.WriteLine("down")
	if got := c.ReadLine(); !strings.Contains(got, "only root") {
		t.Errorf("a member's down: %q", got)
	}
}

func TestWithoutAGroupOnlyRootIsServed(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	s.client(as(alice, 0), "denied: the agent of lab0 serves only root", "7640", "0")
}

func TestQuotaIsPerUserAndOwnersArePrivate(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 5})
	a := s.start(Config{XDPGroup: strconv.Itoa(group), Quota: 2 * xsk.Config{}.MemorySize()})
	first := s.client(as(alice, group), "sockets: 2", "7640", "0")
	s.client(as(alice, group), "denied: user 61001 has locked 12 MiB", "7641", "0")
	second := s.client(as(bob, group), "sockets: 1", "7642", "1")
	second.WriteLine("owners")
	if got, want := second.ReadLine(), "0:0: 1:0: 2:61002:[::]:7642 <nil>"; got != want {
		t.Errorf("a user sees %q, want %q", got, want)
	}
	first.Kill()
	s.eventually("the dead client's queues are freed", func() bool { return len(a.Status().Owners) == 1 })
	s.client(as(alice, group), "sockets: 2", "7640", "0")
}

func TestManyUserIDsDoNotMultiplyTheQuota(t *testing.T) {
	const quota = 4096
	a := &Agent{cfg: Config{Quota: quota}}
	defer a.charges.close()
	for user := range uint32(maxQuotas + 1) {
		fd, err := a.lockMemory(charge{uid: alice + user, size: quota}, func(int) (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC) })
		if user == maxQuotas {
			wantError(t, err, ErrDenied, "all users together")
			break
		}
		labtest.Must(t, err)
		t.Cleanup(func() { _ = unix.Close(fd) })
	}
}

func TestDeathFreesTheQueueAndWakesWatchers(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	w := s.watch()
	fd := s.bind("[::]:7641")
	_, err := s.tryClaim(Request{Socket: fd})
	wantError(t, err, ErrNoAgent, "xfab up lab0")
	s.start(Config{})
	s.await("the watcher hears of the agent", w.C)

	c := s.client(lab.StartOptions{}, "sockets: 1", "7640", "0")
	_, err = s.tryClaim(Request{Socket: fd})
	wantError(t, err, ErrBusy, "every queue")
	// The queue's owner must not get another port's packets.
	s.wantByKernel(fd, s.host.IPv4, 7641, "not for the owner")

	c.Kill()
	s.await("the watcher hears of the free queue", w.C)
	s.wantByXDP(s.claim(Request{Socket: fd}), s.host.IPv4, 7641, "mine now")
}

func TestOnlyAnExclusiveBoundUDPSocketProvesAPort(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	socket := func(n *lab.Namespace, kind, option int, bind bool) (fd int) {
		must(t, n.Do(func() (err error) {
			if fd, err = unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0); err != nil {
				return err
			}
			t.Cleanup(func() { _ = unix.Close(fd) })
			if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, 1); err != nil || !bind {
				return err
			}
			return unix.Bind(fd, &unix.SockaddrInet4{})
		}))
		return fd
	}
	const harmless = unix.SO_BROADCAST
	for _, c := range []struct {
		fault string
		fd    int
	}{
		{"not a UDP socket", socket(s.host.Namespace, unix.SOCK_STREAM, harmless, true)},
		{"not bound", socket(s.host.Namespace, unix.SOCK_DGRAM, harmless, false)},
		{"another network namespace", socket(s.peer.Namespace, unix.SOCK_DGRAM, harmless, true)},
		{"another interface", socket(s.host.Namespace, unix.SOCK_DGRAM, unix.SO_BINDTOIFINDEX, true)},
		{"share its port", socket(s.host.Namespace, unix.SOCK_DGRAM, unix.SO_REUSEADDR, true)},
		{"share its port", socket(s.host.Namespace, unix.SOCK_DGRAM, unix.SO_REUSEPORT, true)},
	} {
		_, err := s.tryClaim(Request{Socket: c.fd})
		wantError(t, err, ErrDenied, c.fault)
	}
	s.claim(Request{Socket: socket(s.host.Namespace, unix.SOCK_DGRAM, harmless, true)})
}

func TestLeaseEndsWhenTheSocketGivesUpItsPort(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	fd := s.bind("0.0.0.0:0")
	l := s.claim(Request{Socket: fd})
	// Connecting to AF_UNSPEC, for which there is no Sockaddr, frees a port that the kernel chose.
	must(t, disconnect(fd))
	s.await("the lease ends", l.Gone())
}

func TestClaimCoversOnlyTheBoundAddress(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	added := netip.MustParseAddr("198.18.0.77")
	l := s.claim(Request{Socket: s.bind(s.host.IPv4.String() + ":7640")})
	must(t, s.host.AddAddr(lab.Interface, netip.PrefixFrom(added, 24)))
	s.wantByKernel(s.bind("198.18.0.77:7640"), added, 7640, "same port, another address")
	s.wantByXDP(l, s.host.IPv4, 7640, "bound address")
}

func TestLargerMTUEndsTheLeaseAndTheNextCarriesJumboFrames(t *testing.T) {
	if !KernelAtLeast(6, 6) {
		t.Skip("multi-buffer AF_XDP takes Linux 6.6")
	}
	s := newSite(t, lab.LinkOptions{})
	s.start(Config{})
	fd := s.bind("[::]:7640")
	l := s.claim(Request{Socket: fd})
	for _, mtu := range []int{3000, 9000} {
		must(t, s.host.SetMTU(lab.Interface, mtu))
		must(t, s.peer.SetMTU(lab.Interface, mtu))
		s.await("the lease ends", l.Gone())
		text := strings.Repeat("j", mtu-28-len(header))
		s.wantByKernel(fd, s.host.IPv4, 7640, text)
		must(t, l.Close())
		l = s.claim(Request{Socket: fd})
		s.wantByXDP(l, s.host.IPv4, 7640, text)
	}
}

func TestQueueBoundOutsideTheAgentIsSkipped(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 2})
	outside, err := inHost(s, func() (*xsk.Socket, error) { return xsk.Open(xsk.Config{Ifindex: s.ifindex}) })
	must(t, err)
	defer outside.Close()
	s.start(Config{})
	if l := s.claim(Request{Socket: s.bind("[::]:7640")}); len(l.Sockets) != 1 || l.Sockets[0].Queue() != 1 {
		t.Errorf("got %d sockets, the first on queue %d", len(l.Sockets), l.Sockets[0].Queue())
	}
	_, err = s.tryClaim(Request{Socket: s.bind("[::]:7641")})
	wantError(t, err, ErrBusy, "queue 0", "ss --xdp")
}

func TestSquatterIsNotTrustedAndDoesNotBlockRoot(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	squatter := labtest.Spawn(t, s.host.Namespace, as(bob), "squatter")
	squatter.ReadLine()
	fd := s.bind("[::]:7640")
	_, err := s.tryClaim(Request{Socket: fd})
	wantError(t, err, ErrNoAgent, "not root's")
	s.start(Config{})
	s.wantByXDP(s.claim(Request{Socket: fd}), s.host.IPv4, 7640, "root's agent")
	squatter.WriteLine("anything?")
	if got := squatter.ReadLine(); got != "nothing more" {
		t.Errorf("the squatter %s", got)
	}
}
