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
	link            io.Closer // nil in mode TC, where Agent.hook has it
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

// NeedsTC says why Auto does not even try XDP, if so.
func (d Device) NeedsTC() string {
	switch {
	case Stacked(d.Kind):
		return fmt.Sprintf("%s is a %s above the real device, and AF_XDP would bypass it", d.Name, d.Kind)
	case d.Kind == "macvlan":
		return d.Name + " is a macvlan, which has no XDP and no queues of its own"
	}
	return ""
}

// attach puts the XDP program on the interface, or else chooses tc, which the next refresh attaches.
func (a *Agent) attach() (attachment, error) {
	d, asked := a.device, a.cfg.Mode
	// An endpoint attaches for the sake of AF_XDP, and so has no use for tc.
	mayUseTC, why := asked == Auto && !a.cfg.embedded, d.NeedsTC()
	switch {
	case asked == TC:
		return byTC("as asked"), nil
	case mayUseTC && why != "":
		return byTC(why), nil
	case mayUseTC && a.rules.TC.Ingress != "":
		return byTC(d.Name + " has another tc program or filter on ingress, which XDP would skip"), nil
	case Stacked(d.Kind):
		return attachment{}, refuse(ErrUnsupported, "%s: a plain 'xfab up %s' gives rings there, which the back end auto uses", why, d.Name)
	}
	mode, why := asked, "as asked"
	if asked == Auto {
		mode, why = d.AutoMode()
	}
	if mode == Native && d.Driver == netvsc {
		return attachment{}, refuse(ErrUnsupported, "%s: %s: use --mode generic", d.Name, netvscWhy)
	}
	link, err := attachAlone(a.program, d, mode)
	if err != nil && mode == Native && !errors.Is(err, ErrBusy) {
		if asked != Auto {
			return attachment{}, refuse(ErrUnsupported, "%s (%s) refuses native XDP: %v: %s", d.Name, d.Driver, err, nativeRemedy(d, err, "use --mode generic"))
		}
		mode, why = Generic, fmt.Sprintf("%s refuses native XDP: %v", d.Driver, err)
		if remedy := nativeRemedy(d, err, ""); remedy != "" {
			why += "; for native mode, " + remedy
		}
		if mayUseTC && refusesMTU(err) { // generic mode would copy every long frame of the host
			return byTC(why), nil
		}
		link, err = attachAlone(a.program, d, mode)
	}
	if err != nil && !errors.Is(err, ErrBusy) {
		err = refuse(ErrUnsupported, "%s (%s) refuses generic XDP: %v", d.Name, d.Driver, err)
	}
	switch {
	case err == nil:
		return attachment{link, mode, why, cost(d, mode)}, nil
	case mayUseTC:
		return byTC(err.Error()), nil
	}
	return attachment{}, fmt.Errorf("%w: 'xfab up %s --mode tc' gives rings there, which the back end auto uses", err, d.Name)
}

func byTC(why string) attachment {
	return attachment{mode: TC, why: why, cost: "other traffic in passes a few checks, and keeps every offload"}
}

// refusesMTU goes by the driver's words, as nativeRemedy does.
func refusesMTU(err error) bool {
	return strings.Contains(strings.ToLower(err.Error()), "mtu") || errors.Is(err, unix.ERANGE)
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
			return nil, refuse(ErrBusy, "%s cannot take an XDP program (%v), as when a device above or below it has one", d.Name, err)
		}
		return nil, refuse(ErrBusy, "%s already has the XDP program %s, which is left alone", d.Name, now.ProgramName())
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
	case refusesMTU(err):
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
