package agent

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func (s site) spawnAgent() *labtest.Child {
	a := labtest.Spawn(s, s.host.Namespace, lab.StartOptions{}, "agent")
	a.ReadLine()
	return a
}

func TestStoppedAgentIsNamedAndKeepsNoPort(t *testing.T) {
	s := newLoneSite(t, lab.LinkOptions{})
	a := s.spawnAgent()
	must(t, a.Signal(syscall.SIGSTOP))
	s.eventually("the agent stops", func() bool { return stopped(int32(a.Pid())) })
	watcher := s.watch()

	addr := netip.MustParseAddrPort("[::]:7640")
	fd, err := inHost(s, func() (int, error) { return bindUDP(addr) })
	must(t, err)
	_, err = s.tryClaim(Request{Socket: fd, Attach: true})
	wantError(t, err, ErrNotAnswering, "is stopped", fmt.Sprint("kill -CONT ", a.Pid()))
	_, err = inHost(s, func() (int, error) { return NewChunk(s.ifindex, bpf.ChunkUnit) })
	wantError(t, err, ErrNotAnswering, "is stopped")
	must(t, unix.Close(fd))
	fd = s.bind(addr.String())

	must(t, a.Signal(syscall.SIGCONT))
	s.await("the watcher hears that the agent goes on", watcher.C)
	s.claim(Request{Socket: fd})
}

func TestLeaseLastsOnlyWhileItsAgentWatches(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	a := s.spawnAgent()
	l := s.claim(Request{Socket: s.bind("[::]:7640")})
	must(t, a.Signal(syscall.SIGSTOP))
	s.await("the lease ends", l.Gone())
	wantError(t, l.Err(), ErrNotAnswering, "is stopped")
}

func TestAgentOutlastsANetlinkError(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	a := s.spawnAgent()
	req := Request{Socket: s.bind("[::]:7640")}
	l := s.claim(req)
	var limit unix.Rlimit
	must(t, unix.Prlimit(a.Pid(), unix.RLIMIT_NOFILE, nil, &limit))
	must(t, unix.Prlimit(a.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}, nil))
	s.run("ip addr add 192.168.9.1/32 dev lab0")
	s.await("the agent, which sees nothing, revokes the lease", l.Gone())
	must(t, unix.Prlimit(a.Pid(), unix.RLIMIT_NOFILE, &limit, nil))
	s.reclaim(l, req)
}

func TestOtherVersionsAreRefusedByName(t *testing.T) {
	s := newSite(t, lab.LinkOptions{})
	fd := s.bind("[::]:7640")
	listener, err := inHost(s, func() (*net.UnixListener, error) { return unixsock.Listen(agentKind(s.ifindex)) })
	must(t, err)
	old := unixsock.Serve(listener, func(conn *unixsock.Conn) {
		var req request
		if conn.ReceivePlain(&req) == nil && req.Op == opStatus {
			_ = conn.Send(reply{Status: &Status{Interface: lab.Interface}})
		} else {
			_ = conn.Send(failure(refuse(ErrUnsupported, "not understood")))
		}
	})
	words := []string{"speaks version 1", "program version 2", "xfab down lab0"}
	_, err = s.tryClaim(Request{Socket: fd})
	wantError(t, err, ErrUnsupported, words...)
	status, err := inHost(s, func() (Status, error) { return Query(s.ifindex) })
	must(t, err)
	wantError(t, status.Mismatch(), ErrUnsupported, words...)
	old.Close()

	s.start(Config{})
	err = s.host.Do(func() error {
		return ask(s.ifindex, func(conn *unixsock.Conn) error {
			must(t, conn.Send(request{Version: 1, Op: opClaim}, fd))
			_, err := awaitPlain(conn, exchangeTimeout)
			return err
		})
	})
	wantError(t, err, ErrUnsupported, "speaks version 2", "program version 1", "rebuild")
}

func TestLeaseSaysWhyItLacksQueues(t *testing.T) {
	s := newSite(t, lab.LinkOptions{Queues: 4})
	s.start(Config{XDPGroup: fmt.Sprint(group), Quota: 14 << 20})
	c := s.client(as(alice, group), "sockets:", "7640", "0")
	c.WriteLine("shortfall")
	if got := c.ReadLine(); !strings.Contains(got, "--quota") {
		t.Errorf("the shortfall is %q", got)
	}
	must(t, s.claim(Request{Socket: s.bind("[::]:7641")}).Shortfall)
}

func TestLackOfDescriptorsOrOfAMountIsNamed(t *testing.T) {
	if !labtest.Isolated(t) {
		return
	}
	want := func(err error, remedy string) {
		t.Helper()
		if wantError(t, err, nil, remedy); strings.Contains(err.Error(), "Linux") || strings.Contains(err.Error(), "requires") {
			t.Errorf("%q blames the kernel", err)
		}
	}
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	open, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	for spare := range uint64(8) {
		must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(len(open)) + spare, Max: limit.Max}))
		_, err = LoadProgram()
		want(err, "ulimit -n")
	}
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	_, err = CurrentNamespace()
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	want(err, "ulimit -n")

	runtime.LockOSThread() // for good, since its mounts are its own
	must(t, unix.Unshare(unix.CLONE_NEWNS))
	must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	must(t, unix.Mount("none", "/sys", "tmpfs", 0, ""))
	_, err = LoadProgram()
	want(err, "mount /sys")
	must(t, unix.Mount("none", "/proc", "tmpfs", 0, ""))
	_, err = CurrentNamespace()
	want(err, "mount /proc")
}
