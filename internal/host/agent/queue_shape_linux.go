package agent

import (
	"cmp"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/xsk"
)

const (
	// frameOverhead is an Ethernet header.
	frameOverhead = 14
	// deviceOverhead is what a device may store besides: two VLAN tags and the frame check.
	deviceOverhead = 12
	// longestLinearFrame is what every driver keeps in one buffer. A socket that is
	// not multi-buffer may get only the start of a longer frame.
	longestLinearFrame = 3072
	// lentBuffers is more than a client holds outside the rings.
	lentBuffers = 256
)

// The reasons for copy mode.
const (
	copyGeneric  CopyReason = "zero-copy needs native mode"
	copyDriver   CopyReason = "the driver has no zero-copy"
	copyRefused  CopyReason = "the driver refused zero-copy; the kernel's log may say why"
	copyJumbo    CopyReason = "at this MTU a frame may span buffers, and drivers drop such frames in zero-copy"
	copyRing     CopyReason = "the driver does not tell the size of its receive ring, which zero-copy must keep filled"
	copyRestarts CopyReason = "the driver restarts the whole device as each zero-copy socket opens and closes; 'xfab up --mode native' accepts that"
	copyMemlock  CopyReason = "the agent's memlock limit is too low for zero-copy on every queue"
	copyPrivacy  CopyReason = "zero-copy shows all of a queue's traffic, so it is only for root with CAP_NET_RAW"
)

// shape is the kind of socket that a client gets.
type shape struct {
	xsk.Config
	copyWhy CopyReason
	// bindFirst is set if a client that bound the socket by itself could take zero-copy, which it may not have.
	bindFirst bool
}

// terms is what decides a shape, besides the device.
type terms struct {
	// mode is where the program runs, and asked what Config.Mode said.
	mode, asked string
	// memlock is the agent's limit, or zero.
	memlock int
	// mayCapture is whether the client could read the interface's traffic anyway.
	mayCapture bool
}

// shapeFor shapes a client's sockets for the device as it is now. The caller holds mu.
func (a *Agent) shapeFor(client unix.Ucred) shape {
	// Process 0 is one that our PID namespace hides, and would mean ourselves.
	return a.shape(trusted(client.Uid) && client.Pid != 0 && HasCapability(int(client.Pid), unix.CAP_NET_RAW))
}

func (a *Agent) shape(mayCapture bool) shape {
	return chooseShape(a.device, terms{a.attachment.mode, a.cfg.Mode, Memlock(), mayCapture})
}

// chooseShape allows zero-copy only where it can do the host no harm. The device then
// receives all of a queue's traffic into the client's buffers, and into no others.
func chooseShape(d Device, t terms) shape {
	zero := zeroCopyConfig(d)
	var why CopyReason
	switch {
	case d.Features.Known && !d.Features.ZeroCopy:
		why = copyDriver
	case t.mode != Native:
		why = copyGeneric // mlx5, ice and ena accept the bind, and then send nothing
	case !fitsOneBuffer(d, zero):
		why = copyJumbo
	case d.rxRing == 0:
		why = copyRing
	case d.Driver == "ena" && t.asked != Native:
		why = copyRestarts
	case t.memlock > 0 && t.memlock < d.Queues*zero.MemorySize():
		why = copyMemlock
	case !t.mayCapture:
		why = copyPrivacy
	default:
		return shape{Config: zero}
	}
	return shape{copyConfig(d), why, !t.mayCapture && mayZeroCopy(d)}
}

// copyOnlyDrivers had no zero-copy before Linux 6.3, from which a driver says so itself.
var copyOnlyDrivers = []string{
	"veth", "tun", "macvlan", "ipvlan", "virtio_net", "hv_netvsc", "vmxnet3", "vif",
	"e1000", "e1000e", "igb", "ixgbevf", "mlx4_en", "r8169", "tg3",
}

func mayZeroCopy(d Device) bool {
	if d.Features.Known {
		return d.Features.ZeroCopy
	}
	return !slices.Contains(copyOnlyDrivers, d.Driver)
}

// copyConfig picks the smallest buffers that carry the device's frames.
func copyConfig(d Device) xsk.Config {
	c := xsk.Config{Ifindex: d.Index, BufferSize: 2048, Copy: true}
	if d.MTU+frameOverhead > c.MaxFrame() {
		c.BufferSize = 4096
	}
	c.MultiBuffer = d.MTU+frameOverhead > longestLinearFrame && KernelAtLeast(6, 6)
	return c
}

// zeroCopyConfig has buffers to spare, which keep the device's ring full while the client is stopped.
func zeroCopyConfig(d Device) xsk.Config {
	c := xsk.Config{Ifindex: d.Index, BufferSize: 2048, SpareBuffers: d.rxRing + lentBuffers}
	if d.Driver == "ena" || !fitsOneBuffer(d, c) { // ena takes only whole pages
		c.BufferSize = 4096
	}
	return c
}

func fitsOneBuffer(d Device, c xsk.Config) bool {
	return d.MTU+frameOverhead+deviceOverhead <= steerableFrame(c)
}

func steerableFrame(c xsk.Config) int {
	if c.MultiBuffer {
		return c.MaxFrame()
	}
	return min(c.MaxFrame(), longestLinearFrame)
}

// outgrown is whether the device's MTU now calls for other sockets.
func (s shape) outgrown(d Device) bool {
	return steerableFrame(s.Config) < steerableFrame(copyConfig(d)) || !s.Copy && !fitsOneBuffer(d, s.Config)
}

// whyCopies says why a bound socket of this shape copies, if it does.
func (s shape) whyCopies(h *xsk.Handle) CopyReason {
	if h.ZeroCopy() {
		return ""
	}
	return cmp.Or(s.copyWhy, copyRefused)
}

// sockets describes what root would get now. The caller holds mu.
func (a *Agent) sockets() Sockets {
	if a.attachment.mode == TC {
		return Sockets{}
	}
	s := a.shape(true)
	return Sockets{CopyWhy: s.copyWhy, QueueBytes: s.MemorySize(), Memlock: Memlock()}
}

// Memlock is how many bytes this process may lock, or zero if there is no limit.
func Memlock() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // fails only for a bad argument
	if int(limit.Cur) < 0 || HasCapability(os.Getpid(), unix.CAP_IPC_LOCK) {
		return 0
	}
	return max(int(limit.Cur), 1)
}

// HasCapability is whether a process has that capability in effect.
func HasCapability(pid int, capability uint) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: int32(pid)}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
