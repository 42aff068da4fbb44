package agent

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
)

// Hyper-V's driver hands a native program on to the virtual function, which may be added at any time.
const (
	netvsc    = "hv_netvsc"
	netvscWhy = "on hv_netvsc, a native program also runs on the virtual function, whose frames cannot reach a socket and are dropped"
)

// attachment is the program on an interface.
type attachment struct {
	link            io.Closer
	mode, why, cost string
}

// AutoMode returns the mode that Auto tries first, and the reason.
func (d Device) AutoMode() (mode, why string) {
	switch {
	case d.Driver == "veth":
		return Generic, "on veth, native mode is no faster and turns off the other end's segmentation offload"
	case d.Driver == netvsc:
		return Generic, netvscWhy
	case d.Features.ZeroCopy:
		return Native, "the driver has zero-copy"
	}
	// Some drivers admit to native mode only once a program is attached, so it is always tried.
	return Native, "it costs other traffic less than generic mode"
}

func attach(program *bpf.Program, d Device, mode string) (attachment, error) {
	why, auto := "as asked", mode == Auto
	if auto {
		mode, why = d.AutoMode()
	}
	if mode == Native && d.Driver == netvsc {
		return attachment{}, refuse(ErrUnsupported, "%s: %s: use --mode generic", d.Name, netvscWhy)
	}
	link, err := attachAlone(program, d, mode)
	if err != nil && mode == Native && !errors.Is(err, ErrBusy) {
		if !auto {
			return attachment{}, refuse(ErrUnsupported, "%s (%s) refuses native XDP: %v: %s", d.Name, d.Driver, err, nativeRemedy(d, err, "use --mode generic"))
		}
		mode, why = Generic, fmt.Sprintf("%s refuses native XDP: %v", d.Driver, err)
		if remedy := nativeRemedy(d, err, ""); remedy != "" {
			why += "; for native mode, " + remedy
		}
		link, err = attachAlone(program, d, mode)
	}
	if errors.Is(err, ErrBusy) {
		return attachment{}, err
	}
	if err != nil {
		return attachment{}, refuse(ErrUnsupported, "%s (%s) refuses generic XDP: %v: programs will use kernel UDP there", d.Name, d.Driver, err)
	}
	return attachment{link, mode, why, cost(d, mode)}, nil
}

// attachAlone attaches unless another program is there.
func attachAlone(program *bpf.Program, d Device, mode string) (io.Closer, error) {
	for deadline := time.Now().Add(releaseTime); ; time.Sleep(retryPause) {
		link, err := program.Attach(d.Index, mode == Native)
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EEXIST) {
			return link, err
		}
		now, findErr := FindDevice(d.Name)
		if findErr != nil {
			return nil, findErr
		}
		// The program of an agent that was killed outlasts it by a moment.
		name := bpf.NameOf(now.Program)
		if (name == "" || name == bpf.Name) && time.Now().Before(deadline) {
			continue
		}
		if now.Program == 0 {
			return nil, refuse(ErrBusy, "%s cannot take an XDP program (%v): see with 'ip link' whether a device above or below it has one", d.Name, err)
		}
		return nil, refuse(ErrBusy, "%s already has the XDP program %s, which is left alone: stop what attached it, or go on with kernel UDP", d.Name, now.ProgramName())
	}
}

// nativeRemedy goes by the driver's words, since the errno says little. Both are
// the kernel's: err has no text of ours.
func nativeRemedy(d Device, err error, otherwise string) string {
	var remedy string
	switch words := strings.ToLower(err.Error()); {
	// Older versions of gve give no words, and keep EINVAL for the number of queues.
	case d.Driver == "gve" && errors.Is(err, unix.EINVAL):
		remedy = fewerQueues(d)
	case d.Driver == "gve" && words == unix.EOPNOTSUPP.Error():
		remedy = fmt.Sprintf("turn off LRO (ethtool -K %s lro off), keep the MTU under 2032, and see the kernel's log", d.Name)
	case strings.Contains(words, "mtu") && d.Driver == "veth":
		remedy = "lower the MTU of the other end"
	case strings.Contains(words, "mtu") || errors.Is(err, unix.ERANGE):
		remedy = fmt.Sprintf("lower the MTU (ip link set %s mtu 1500)", d.Name)
	case d.Driver == "virtio_net" && strings.Contains(words, "host is implementing"):
		remedy = "give the virtual NIC ctrl_guest_offloads=on, or turn its guest offloads off"
	case strings.Contains(words, "lro") || strings.Contains(words, "gro"):
		remedy = fmt.Sprintf("turn off receive coalescing (ethtool -K %s lro off rx-gro-hw off)", d.Name)
	case strings.Contains(words, "queue") && !strings.Contains(words, "queue format") || strings.Contains(words, "channel") || strings.Contains(words, "rings"):
		remedy = fewerQueues(d)
	default:
		return otherwise
	}
	if otherwise != "" {
		remedy += ", or " + otherwise
	}
	return remedy
}

// fewerQueues leaves half of the device's send queues for XDP.
func fewerQueues(d Device) string {
	if c := d.channels; c.maxCombined == 0 && c.maxTx > 0 {
		return fmt.Sprintf("leave queues for XDP (ethtool -L %s rx %d tx %[2]d)", d.Name, max(min(c.rx, c.maxTx/2), 1))
	}
	return fmt.Sprintf("leave queues for XDP (ethtool -L %s combined %d)", d.Name, max(d.Queues/2, 1))
}

func cost(d Device, mode string) string {
	switch {
	case mode == Generic:
		return "other traffic in loses receive coalescing (GRO) and may be copied once more, which slows bulk TCP"
	case d.Driver == "veth":
		return "the other end loses segmentation offload, which slows bulk TCP several times over"
	case d.Driver == "virtio_net":
		return "other traffic in loses the hypervisor's coalescing and checksums, which slows bulk TCP"
	default:
		return "other traffic in passes a few checks, and loses the device's own coalescing (LRO)"
	}
}
