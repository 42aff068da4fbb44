package lab_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestMain(m *testing.M) {
	labtest.Main(m, labtest.Roles{"describe": describe, "parent": parent})
}

func describe([]string) error {
	cpus, err := lab.CPUs()
	_, missing := net.InterfaceByName(lab.Interface)
	fmt.Println(os.Getuid(), cpus, missing == nil)
	return err
}

func parent([]string) error {
	n, err := lab.NewNamespace("orphanage")
	if err != nil {
		return err
	}
	p, err := n.Start(exec.Command("sleep", "120"), lab.StartOptions{})
	if err != nil {
		return err
	}
	fmt.Println(p.Pid())
	return p.Wait()
}

func networks(t *testing.T) map[string]*lab.Network {
	opt := lab.LinkOptions{MTU: 3000, Queues: 2}
	return map[string]*lab.Network{
		"pair": labtest.Pair(t, opt), "bridged": labtest.Bridged(t, 3, opt), "routed": labtest.Routed(t, 3, opt),
	}
}

func TestHostsTalkTCPWithCubic(t *testing.T) {
	for name, nw := range networks(t) {
		a, b := nw.Hosts[0], nw.Hosts[1]
		for _, ip := range []netip.Addr{b.IPv4, b.IPv6} {
			addr := netip.AddrPortFrom(ip, 80).String()
			var l net.Listener
			labtest.Must(t, b.Do(func() (err error) { l, err = net.Listen("tcp", addr); return err }))
			var algorithm string
			labtest.Must(t, a.Do(func() error {
				c, err := net.DialTimeout("tcp", addr, time.Minute)
				if err != nil {
					return err
				}
				f, err := c.(*net.TCPConn).File()
				if err != nil {
					return err
				}
				algorithm, err = unix.GetsockoptString(int(f.Fd()), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
				return errors.Join(err, f.Close(), c.Close(), l.Close())
			}))
			if algorithm != "cubic" {
				t.Errorf("%s: TCP to %s uses %q", name, ip, algorithm)
			}
		}
	}
}

func TestLinkOptionsReachBothEnds(t *testing.T) {
	for name, nw := range networks(t) {
		for _, h := range nw.Hosts {
			l, err := h.Netlink.LinkByName(lab.Interface)
			labtest.Must(t, err)
			if a := l.Attrs(); a.MTU != 3000 || a.NumRxQueues != 2 || a.NumTxQueues != 2 {
				t.Errorf("%s %s: MTU %d, queues %d and %d", name, h.Name, a.MTU, a.NumRxQueues, a.NumTxQueues)
			}
		}
	}
}

func TestUDPCountersCountBothFamilies(t *testing.T) {
	n := labtest.Namespace(t, "alone")
	for _, ip := range []string{"127.0.0.1", "::1"} {
		labtest.Must(t, n.Do(func() error {
			c, err := net.ListenPacket("udp", net.JoinHostPort(ip, "0"))
			if err != nil {
				return err
			}
			if _, err := c.WriteTo([]byte{1}, c.LocalAddr()); err != nil {
				return err
			}
			_, _, err = c.ReadFrom(make([]byte, 1))
			return errors.Join(err, c.Close())
		}))
	}
	got, err := n.UDPCounters()
	if want := (lab.UDPCounters{In: 2, Out: 2}); err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestStartSetsNamespaceUserAndCore(t *testing.T) {
	h := labtest.Pair(t, lab.LinkOptions{}).Hosts[0]
	cpus, err := lab.CPUs()
	labtest.Must(t, err)
	last := cpus[len(cpus)-1:]
	opt := lab.StartOptions{User: &syscall.Credential{Uid: 65534, Gid: 65534}, CPUs: last}
	if got, want := labtest.Spawn(t, h.Namespace, opt, "describe").ReadLine(), fmt.Sprint(65534, last, true); got != want {
		t.Errorf("child says %q, want %q", got, want)
	}
	if _, err := net.InterfaceByName(lab.Interface); err == nil {
		t.Error("the test itself ended up in the namespace")
	}
}

func TestStartReportsAMissingProgram(t *testing.T) {
	if _, err := lab.Start(exec.Command("/no/such/program"), lab.StartOptions{}); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestProcessDiesWithItsKilledParent(t *testing.T) {
	labtest.NeedRoot(t)
	p := labtest.Spawn(t, nil, lab.StartOptions{}, "parent")
	pid, err := strconv.Atoi(p.ReadLine())
	labtest.Must(t, err)
	p.Kill()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)); err != nil || strings.Contains(string(stat), ") Z") {
			return
		}
	}
	t.Error("the grandchild lives on")
}

func TestIsolatedSeesOnlyLoopback(t *testing.T) {
	if !labtest.Isolated(t) {
		return
	}
	ifaces, err := net.Interfaces()
	labtest.Must(t, err)
	for _, iface := range ifaces {
		if (iface.Flags&net.FlagUp != 0) != (iface.Name == "lo") {
			t.Errorf("%s is %v", iface.Name, iface.Flags)
		}
	}
}
