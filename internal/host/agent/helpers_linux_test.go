package agent

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// These need not exist on the machine.
const (
	alice, bob = 61001, 61002
	group      = 61100
)

var must = labtest.Must

func TestMain(m *testing.M) {
	labtest.Main(m, labtest.Roles{"client": clientRole, "agent": agentRole, "squatter": squatterRole, "mapper": mapperRole})
}

// clientRole claims a port and prints the outcome. Then for each line of input
// it prints the next frame's payload, or for "down", "shortfall" and "owners" what the agent says.
// After "lease" it reads a source and a destination, and calls leaseFlows.
func clientRole(args []string) error {
	port, _ := strconv.Atoi(args[0])
	queues, _ := strconv.Atoi(args[1])
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}); err != nil {
		return err
	}
	iface, err := net.InterfaceByName(lab.Interface)
	if err != nil {
		return err
	}
	fd, err := bindUDP(netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(port)))
	if err != nil {
		return err
	}
	l, err := Claim(Request{Socket: fd, Ifindex: iface.Index, Queues: queues, Attach: len(args) > 2})
	if err != nil {
		fmt.Printf("%s: %v\n", failure(err).Kind, err)
	} else {
		fmt.Println("sockets:", len(l.Sockets))
	}
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		switch in.Text() {
		case "down":
			_, err := Down(iface.Index)
			fmt.Println(err)
		case "lease":
			in.Scan()
			from, to, _ := strings.Cut(in.Text(), " ")
			fmt.Println(leaseFlows(iface.Index, fd, netip.MustParseAddr(from), netip.MustParseAddr(to)))
		case "shortfall":
			fmt.Println(l.Shortfall)
		case "owners":
			s, err := Query(iface.Index)
			for _, o := range s.Owners {
				fmt.Printf("%d:%d:%s ", o.Queue, o.UID, o.Addr)
			}
			fmt.Println(err)
		default:
			fmt.Println(nextText(l))
		}
	}
	return nil
}

func agentRole([]string) error {
	a, err := Start(Config{Interface: lab.Interface})
	if err != nil {
		return err
	}
	fmt.Println("up")
	return a.Err()
}

// squatterRole listens where an agent would, and says yes to everything.
func squatterRole([]string) error {
	iface, err := net.InterfaceByName(lab.Interface)
	if err != nil {
		return err
	}
	listener, err := unixsock.Listen(agentKind(iface.Index))
	if err != nil {
		return err
	}
	unixsock.Serve(listener, func(conn *unixsock.Conn) {
		if conn.ReceivePlain(new(request)) == nil {
			fmt.Println("was sent a request")
			_ = conn.Send(reply{Status: &Status{}})
		}
	})
	fmt.Println("listening")
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		fmt.Println("nothing more")
	}
	return nil
}

func as(uid uint32, groups ...uint32) lab.StartOptions {
	return lab.StartOptions{User: &syscall.Credential{Uid: uid, Gid: uid, Groups: groups}}
}

func bindUDP(addr netip.AddrPort) (int, error) {
	family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16()})
	if addr.Addr().Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	if err := unix.Bind(fd, name); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// site is a host to run agents on, and a peer that sends to it.
type site struct {
	*testing.T
	host, peer *lab.Host
	ifindex    int
}

func newSite(t *testing.T, opt lab.LinkOptions) site {
	t.Parallel()
	return newLoneSite(t, opt)
}

// newLoneSite is for a test during which no other may start a process, which
// would hold this one's descriptors until its exec.
func newLoneSite(t *testing.T, opt lab.LinkOptions) site {
	nw := labtest.Pair(t, opt)
	link, err := nw.Hosts[0].Netlink.LinkByName(lab.Interface)
	must(t, err)
	return site{t, nw.Hosts[0], nw.Hosts[1], link.Attrs().Index}
}

func inHost[T any](s site, f func() (T, error)) (v T, err error) {
	err = s.host.Do(func() (err error) { v, err = f(); return err })
	return v, err
}

func (s site) tryStart(cfg Config) (*Agent, error) {
	cfg.Interface = lab.Interface
	a, err := inHost(s, func() (*Agent, error) { return Start(cfg) })
	if err == nil {
		s.Cleanup(a.Close)
	}
	return a, err
}

func (s site) start(cfg Config) *Agent {
	s.Helper()
	a, err := s.tryStart(cfg)
	must(s, err)
	return a
}

func (s site) bind(addr string) int {
	s.Helper()
	fd, err := inHost(s, func() (int, error) { return bindUDP(netip.MustParseAddrPort(addr)) })
	must(s, err)
	s.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func (s site) tryClaim(req Request) (*Lease, error) {
	req.Ifindex = s.ifindex
	l, err := inHost(s, func() (*Lease, error) { return Claim(req) })
	if err == nil {
		s.Cleanup(func() { _ = l.Close() })
	}
	return l, err
}

func (s site) claim(req Request) *Lease {
	s.Helper()
	l, err := s.tryClaim(req)
	must(s, err)
	must(s, s.host.Do(func() error {
		return leaseFlows(s.ifindex, req.Socket, s.peer.IPv4, s.host.IPv4, s.peer.IPv6, s.host.IPv6)
	}))
	return l
}

func (s site) watch() *Watcher {
	s.Helper()
	w, err := inHost(s, Watch)
	must(s, err)
	s.Cleanup(func() { _ = w.Close() })
	return w
}

func (s site) client(opt lab.StartOptions, want string, args ...string) *labtest.Child {
	s.Helper()
	c := labtest.Spawn(s, s.host.Namespace, opt, "client", args...)
	if got := c.ReadLine(); !strings.HasPrefix(got, want) {
		s.Fatalf("the client says %q, want %q", got, want)
	}
	return c
}

func (s site) programID() uint32 {
	s.Helper()
	d, err := inHost(s, func() (Device, error) { return FindDevice(lab.Interface) })
	must(s, err)
	return d.Program
}

// header starts a packet for AF_XDP.
var header = append([]byte{0xFA, 1, 1, 0}, bytes.Repeat([]byte{0xEE}, 16)...)

// sessionOf gives each source port of the tests' packets a session of its own.
func sessionOf(port uint16) uint64 { return uint64(port) << 1 }

// sourcePort is the port that the peer sends from, which differs by family.
func sourcePort(to netip.Addr) uint16 { return 50000 + uint16(to.BitLen()) }

// leaseFlows shares a session table that lets the peer's packets bypass the kernel
// for good. pairs are sources, each with its destination.
func leaseFlows(ifindex, socket int, pairs ...netip.Addr) error {
	iface, err := net.InterfaceByIndex(ifindex)
	if err != nil {
		return err
	}
	fd, err := NewChunk(ifindex, bpf.SessionTableSize)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	chunk, err := unix.Mmap(fd, 0, bpf.SessionTableSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	for pair := range slices.Chunk(pairs, 2) {
		port := sourcePort(pair[1])
		flow := bpf.Flow{Remote: netip.AddrPortFrom(pair[0], port), Local: pair[1], Ifindex: ifindex, MAC: [6]byte(iface.HardwareAddr)}
		bpf.SessionTableAt(chunk).Add(sessionOf(port), new(bpf.Session)).Lease(flow, math.MaxInt64)
	}
	return errors.Join(unix.Munmap(chunk), Share(ifindex, socket, bpf.SessionChunk, fd))
}

// send sends the host a packet that ends in text.
func (s site) send(to netip.Addr, port uint16, text string) {
	s.Helper()
	header := bytes.Clone(header)
	binary.LittleEndian.PutUint64(header[4:], sessionOf(sourcePort(to)))
	must(s, s.peer.Do(func() error {
		c, err := net.DialUDP("udp", &net.UDPAddr{Port: int(sourcePort(to))}, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, port)))
		if err != nil {
			return err
		}
		defer c.Close()
		_, err = fmt.Fprintf(c, "%s%s", header, text)
		return err
	}))
}

const testTimeout = 30 * time.Second

func nextText(l *Lease) string {
	frames := make([][]byte, 1)
	for deadline := time.Now().Add(testTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		for _, s := range l.Sockets {
			if s.Receive(frames) == 1 {
				_, text, _ := bytes.Cut(frames[0], header[12:])
				return string(text)
			}
		}
	}
	return "nothing"
}

func (s site) wantByXDP(l *Lease, to netip.Addr, port uint16, text string) {
	s.Helper()
	s.send(to, port, text)
	if got := nextText(l); got != text {
		s.Fatalf("sent %.20q to %s, and the lease got %.20q", text, to, got)
	}
}

func (s site) wantByKernel(fd int, to netip.Addr, port uint16, text string) {
	s.Helper()
	s.send(to, port, text)
	buf := make([]byte, 1<<16)
	var n int
	s.eventually("the kernel's socket gets the packet", func() bool {
		n, _, _ = unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT)
		return n > 0
	})
	if got := string(buf[len(header):n]); got != text {
		s.Fatalf("sent %.20q, and the kernel's socket got %.20q", text, got)
	}
}

func (s site) eventually(what string, ok func() bool) {
	s.Helper()
	for deadline := time.Now().Add(testTimeout); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatalf("never: %s", what)
		}
	}
}

func (s site) await(what string, c <-chan struct{}) {
	s.Helper()
	select {
	case <-c:
	case <-time.After(testTimeout):
		s.Fatalf("never: %s", what)
	}
}

func wantError(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got error %v, want kind %v", err, kind)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("%q does not say %q", err, w)
		}
	}
}
