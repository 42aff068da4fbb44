package lab

import (
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// NewDelayed makes two hosts with the given round trip between them. Their
// interfaces are taps, between which this process relays, so it needs no netem.
// Like a veth, the path keeps a GSO batch whole.
func NewDelayed(roundTrip time.Duration) (*Network, error) {
	return build(2, func(nw *Network) error {
		for i, h := range nw.Hosts {
			tap, err := h.Tap(Interface, true)
			if err != nil {
				return err
			}
			nw.taps = append(nw.taps, tap)
			if err := h.address(0, i+1); err != nil {
				return err
			}
		}
		go relay(nw.taps[0], nw.taps[1], roundTrip/2)
		go relay(nw.taps[1], nw.taps[0], roundTrip/2)
		return nil
	})
}

// tapQueue bounds the frames that wait in a tap, and those that a relay holds.
const tapQueue = 1 << 14

// relay passes frames on late, until from is closed.
func relay(from, to *os.File, delay time.Duration) {
	type frame struct {
		bytes []byte
		due   time.Time
	}
	frames := make(chan frame, tapQueue)
	defer close(frames)
	go func() {
		for f := range frames {
			time.Sleep(time.Until(f.due))
			_, _ = to.Write(f.bytes) // a failure is a lost frame
		}
	}()
	for buf := make([]byte, 1<<17); ; {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		frames <- frame{slices.Clone(buf[:n]), time.Now().Add(delay)}
	}
}

// Tap makes a tap interface that is up, and lasts until the file is closed. With
// offload, frames start with a virtio header and may be whole GSO batches.
func (n *Namespace) Tap(name string, offload bool) (tap *os.File, err error) {
	err = n.Do(func() (err error) {
		tap, err = openTap(name, offload)
		return err
	})
	if err != nil {
		return nil, n.wrap("add tap "+name, err)
	}
	link, err := n.Netlink.LinkByName(name)
	if err == nil {
		err = errors.Join(n.Netlink.LinkSetTxQLen(link, tapQueue), n.Netlink.LinkSetUp(link))
	}
	if err != nil {
		return nil, n.wrap("set up tap "+name, errors.Join(err, tap.Close()))
	}
	return tap, nil
}

func openTap(name string, offload bool) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if offload {
		request.SetUint16(request.Uint16() | unix.IFF_VNET_HDR)
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("open /dev/net/tun", err)
	}
	err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	const tcp, udp = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6, unix.TUN_F_USO4 | unix.TUN_F_USO6
	if err == nil && offload && unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp|udp) != nil {
		err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp) // UDP's needs Linux 6.2
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("ioctl", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}
