package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
)

// wantedSocketBuffer is what an endpoint asks for its UDP socket.
const wantedSocketBuffer = 8 << 20

func examineHost(ctx context.Context, f *findings) {
	examineKernel(f)
	agents, err := agent.List()
	if err != nil {
		f.fail("agent", err.Error(), "")
	}
	served := slices.ContainsFunc(agents, func(s agent.Status) bool { return s.Allowed })
	privileged := examinePrivileges(f, served)
	examineMemlock(f, privileged)
	examineSocketBuffers(f)
	granted := examineInterfaces(f, agents, privileged)

	examineLoopback(ctx, f)
	switch {
	case !granted && slices.ContainsFunc(agents, givesOnlyRings):
		f.note("back end xdp", "no interface gives it a socket now, so 'auto' receives by a ring", "")
	case !granted && (served || privileged):
		f.warn("back end xdp", "no interface gives it a socket now, so 'auto' uses kernel UDP", "")
	case served:
		f.ok("back end xdp", "an agent serves you, so 'auto' uses AF_XDP too")
	case privileged:
		f.ok("back end xdp", "attaches by itself; 'auto' uses kernel UDP until 'xfab up'")
	default:
		f.warn("back end xdp", "no agent serves you, so 'auto' uses kernel UDP", "sudo xfab up IFACE --group GROUP, with a group of yours")
	}
	examineHardware(f)
}

func examineKernel(f *findings) {
	switch release := "Linux " + agent.KernelRelease(); {
	case !agent.KernelAtLeast(6, 1):
		f.warn("kernel", release+" is older than AF_XDP is supported on", "install Linux 6.1 or later; kernel UDP works meanwhile")
	case !agent.KernelAtLeast(6, 6):
		f.ok("kernel", "%s; frames over 3 KiB take kernel UDP before 6.6", release)
	default:
		f.ok("kernel", "%s", release)
	}
	// A kernel that has AF_XDP refuses it to the unprivileged with another error.
	switch fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); {
	case errors.Is(err, unix.EAFNOSUPPORT):
		f.warn("AF_XDP", "the kernel lacks it, or a sandbox hides it", "use a kernel with CONFIG_XDP_SOCKETS, and allow the address family")
	case err == nil:
		_ = unix.Close(fd)
		fallthrough
	default:
		f.ok("AF_XDP", "the kernel has it")
	}
}

func examinePrivileges(f *findings, served bool) (privileged bool) {
	program, err := agent.LoadProgram()
	switch {
	case err == nil:
		program.Close()
		f.ok("privileges", "you may attach, and the kernel accepts the XDP program")
	case !errors.Is(err, agent.ErrDenied):
		f.warn("privileges", err.Error(), "")
	case served:
		f.ok("privileges", "none are needed, since an agent serves you")
	case os.Geteuid() == 0:
		f.warn("privileges", "root here may not load an XDP program, as in most containers",
			"grant CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK, or run 'xfab up' from the host in this network namespace")
	default:
		f.warn("privileges", "you may not attach, and no agent serves you", "sudo xfab up IFACE --group GROUP, with a group of yours")
	}
	return err == nil
}

func examineMemlock(f *findings, privileged bool) {
	switch limit := agent.Memlock(); {
	case limit == 0:
		f.ok("memlock", "no limit applies")
	case !privileged:
		f.ok("memlock", "%d KiB, which AF_XDP through an agent does not use; RDMA hardware does", limit>>10)
	case limit < agent.DefaultQuota:
		f.warn("memlock", fmt.Sprintf("%d KiB, and each queue locks 6 MiB or more", limit>>10), "ulimit -l unlimited, or grant CAP_IPC_LOCK")
	default:
		f.ok("memlock", "%d MiB", limit>>20)
	}
}

func examineSocketBuffers(f *findings) {
	smallest := wantedSocketBuffer
	for _, name := range []string{"rmem_max", "wmem_max"} {
		text, _ := os.ReadFile("/proc/sys/net/core/" + name) // older kernels show these to the first namespace only
		n, err := strconv.Atoi(strings.TrimSpace(string(text)))
		if err != nil {
			f.note("socket buffers", "their limit cannot be read in this network namespace", "")
			return
		}
		smallest = min(smallest, n)
	}
	if smallest == wantedSocketBuffer || agent.HasCapability(os.Getpid(), unix.CAP_NET_ADMIN) {
		f.ok("socket buffers", "%d MiB", wantedSocketBuffer>>20)
		return
	}
	f.warn("socket buffers", fmt.Sprintf("limited to %d KiB, which can slow long transfers", smallest>>10),
		fmt.Sprintf("sudo sysctl -w net.core.rmem_max=%d net.core.wmem_max=%[1]d", wantedSocketBuffer))
}

// examineInterfaces reports whether any can give this process an AF_XDP socket.
func examineInterfaces(f *findings, agents []agent.Status, privileged bool) (granted bool) {
	devices, err := candidates()
	if err != nil {
		f.warn("interfaces", err.Error(), "allow netlink sockets, without which xfab cannot follow routes")
		return false
	}
	examined := 0
	for _, d := range devices {
		var s *agent.Status
		if i := slices.IndexFunc(agents, func(s agent.Status) bool { return s.Ifindex == d.Index }); i >= 0 {
			s = &agents[i]
		}
		// A host of containers has hundreds of ports that no endpoint would use.
		if s != nil || d.Master == 0 && firstAddress(d) != "-" {
			examineInterface(f, d)
			granted = examineGrant(f, d, s, privileged) || granted
			examineOffloads(f, d)
			examined++
		}
	}
	if examined == 0 {
		f.note("interfaces", "no Ethernet interface has an address, so only kernel UDP is of use", "")
	}
	return granted
}

func examineInterface(f *findings, d agent.Device) {
	about := fmt.Sprintf("%s, MTU %d, %s", d.Driver, d.MTU, plural(d.Queues, "queue"))
	switch features := d.Features; {
	case features.ZeroCopy:
		about += ", native XDP with zero-copy"
	case features.Native:
		about += ", native XDP"
	}
	if note := caveat(d); note != "" {
		f.warn(d.Name, about+"; "+note, "")
	} else {
		f.ok(d.Name, "%s", about)
	}
}

// obstacle says why no agent would serve this process there. s is nil if there is no agent.
func obstacle(d agent.Device, s *agent.Status) (why, remedy string) {
	switch why, remedy := unused(d); {
	case why != "":
		return why, remedy
	case s == nil && d.Program != 0:
		return fmt.Sprintf("%s has the XDP program %s, and no agent", d.Name, d.ProgramName()), "sudo xfab up " + d.Name + ", which attaches beside it by tc"
	case s == nil:
		return "no agent serves " + d.Name, "sudo xfab up " + d.Name
	case s.Mismatch() != nil:
		return s.Mismatch().Error(), ""
	case !s.Allowed && s.Group+s.XDPGroup != "":
		group := cmp.Or(s.Group, s.XDPGroup)
		return "the agent serves the group " + group + ", which this process is not in", "sudo usermod -aG " + group + " $USER, and log in again"
	case !s.Allowed:
		return "the agent serves only root", fmt.Sprintf("sudo xfab down %s; sudo xfab up %[1]s --group GROUP", d.Name)
	}
	return "", ""
}

// examineGrant reports whether this process can get an AF_XDP socket there, by getting one.
func examineGrant(f *findings, d agent.Device, s *agent.Status, privileged bool) (granted bool) {
	mayAttach := s == nil && privileged && d.Program == 0 && !agent.Stacked(d.Kind) && !agent.Stacked(d.MasterKind)
	if mayAttach {
		if err := agent.TrySocket(d); err != nil {
			f.warn(d.Name, err.Error(), "")
			return false
		}
	}
	if why, remedy := obstacle(d, s); why != "" {
		f.warn(d.Name, why, remedy)
		return mayAttach
	}
	if givesOnlyRings(*s) {
		examineRing(f, d, s)
		return false
	}
	e, err := fabric.Open(fabric.Config{Backend: "xdp", Device: d.Name, Options: map[string]string{"queues": "1"}})
	if err != nil {
		f.warn(d.Name, "its agent gives no socket: "+causeOf(err), "")
		return false
	}
	_ = e.Close() // it has no peers
	f.ok(d.Name, "agent %d, %s mode, %s free", s.PID, s.Mode, plural(s.Queues-len(s.Owners), "queue"))
	if short := memlockShortage(s.Memlock, s.QueueBytes, s.Queues); short != "" {
		f.warn(d.Name, short, memlockRemedy)
	}
	return true
}

func givesOnlyRings(s agent.Status) bool {
	return s.Allowed && (!s.AllowedXDP || len(s.Owners) >= s.Queues)
}

// examineRing gets a ring for a moment.
func examineRing(f *findings, d agent.Device, s *agent.Status) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(socket)
		err = unix.Bind(socket, &unix.SockaddrInet4{})
	}
	var lease *agent.Lease
	if err == nil {
		lease, err = agent.Claim(agent.Request{Socket: socket, Ifindex: d.Index, Queues: 1, Ring: bpf.MinRing})
	}
	if err != nil {
		f.warn(d.Name, "its agent gives no ring: "+err.Error(), "")
		return
	}
	defer lease.Close()
	f.ok(d.Name, "agent %d, %s mode, gives you a ring", s.PID, s.Mode)
	if lease.Shortfall != nil {
		f.note(d.Name, lease.Shortfall.Error(), "")
	}
}

func examineOffloads(f *findings, d agent.Device) {
	var off []string
	checksum, segmentation, gro := d.Offloads()
	if !checksum {
		off = append(off, "tx")
	}
	if !segmentation {
		off = append(off, "gso")
	}
	// veth hands GSO batches over whole, and so has none to put together.
	if !gro && d.Driver != "veth" {
		off = append(off, "gro")
	}
	if len(off) == 0 {
		f.ok(d.Name, "has the offloads that long transfers use")
	} else {
		f.warn(d.Name, "offloads that speed up long transfers are off: "+strings.Join(off, ", "), fmt.Sprintf("sudo ethtool -K %s %s on", d.Name, strings.Join(off, " on ")))
	}
}

func examineLoopback(ctx context.Context, f *findings) {
	const topic = "back end udp"
	if lo, err := net.InterfaceByName("lo"); err == nil && lo.Flags&net.FlagUp == 0 {
		f.fail(topic, "loopback is down, so endpoints of this host cannot reach each other", "sudo ip link set lo up")
		return
	}
	if err := reachOverLoopback(ctx, "udp"); err != nil {
		f.fail(topic, causeOf(err), "")
		return
	}
	f.ok(topic, "two endpoints on loopback reached each other")
	if err := reachOverLoopback(ctx, "shm"); err != nil {
		f.warn("back end shm", causeOf(err), "")
	} else {
		f.ok("back end shm", "two endpoints shared memory, so 'auto' does with peers on this host")
	}
}

func reachOverLoopback(ctx context.Context, backend string) error {
	listener, err := fabric.Open(fabric.Config{Backend: backend, Listen: "127.0.0.1:0"})
	if err != nil {
		return err
	}
	defer listener.Close()
	p, err := dialProbe(ctx, backend, listener.Addr(), nil)
	if err != nil {
		return err
	}
	defer p.close()
	return p.roundTrip(ctx, 8)
}

func examineHardware(f *findings) {
	for _, b := range []struct {
		family, tag string
		names       []string
	}{
		{"verbs", "verbs", []string{"verbs"}},
		{"gni", "ofi", []string{"gni"}},
		{"ofi", "ofi", []string{"ofi:cxi", "ofi:efa", "ofi:tcp"}},
	} {
		if !slices.Contains(fabric.Backends(), b.family) {
			f.note("back end "+b.family, "not in this build", "if you have the hardware, build with: make TAGS="+b.tag)
			continue
		}
		for _, name := range b.names {
			topic := "back end " + name
			if e, err := fabric.Open(fabric.Config{Backend: name}); err != nil {
				f.note(topic, causeOf(err), "")
			} else {
				f.ok(topic, "%s opens", name)
				_ = e.Close() // it has no peers
			}
		}
	}
}

// causeOf leaves out the operation, which the line's topic has named.
func causeOf(err error) string {
	if op, ok := errors.AsType[*fabric.OpError](err); ok && op.Err != nil {
		return op.Err.Error()
	}
	return err.Error()
}
