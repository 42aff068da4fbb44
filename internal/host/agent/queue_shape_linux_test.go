package agent

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

func card(driver string, mtu, ring int) Device {
	return Device{Name: "eth0", Driver: driver, MTU: mtu, Queues: 4, rxRing: ring, Features: Features{Known: true, Native: true, ZeroCopy: true}}
}

func TestZeroCopyOnlyWhereItIsHarmless(t *testing.T) {
	root := terms{mode: Native, asked: Auto, mayCapture: true}
	insisting := terms{mode: Native, asked: Native, mayCapture: true}
	for name, c := range map[string]struct {
		device Device
		terms  terms
		why    CopyReason
		buffer int
	}{
		"root":                  {card("mlx5_core", 1500, 1024), root, "", 2048},
		"a long ring":           {card("ice", 1500, 8160), root, "", 2048},
		"a tag would not fit":   {card("ice", 1778, 2048), root, "", 4096},
		"the largest MTU":       {card("ice", 3046, 2048), root, "", 4096},
		"before Linux 6.3":      {Device{Driver: "i40e", MTU: 1500, rxRing: 512}, root, "", 2048},
		"ena, as asked":         {card("ena", 1500, 1024), insisting, "", 4096},
		"ena":                   {card("ena", 1500, 1024), root, copyRestarts, 2048},
		"ena with jumbo frames": {card("ena", 9001, 1024), insisting, copyJumbo, 4096},
		"just too large an MTU": {card("ice", 3047, 2048), root, copyJumbo, 4096},
		"a member":              {card("mlx5_core", 1500, 1024), terms{mode: Native}, copyPrivacy, 2048},
		"a generic program":     {card("ice", 1500, 2048), terms{mode: Generic, mayCapture: true}, copyGeneric, 2048},
		"an unknown ring":       {card("other", 1500, 0), root, copyRing, 2048},
		"no zero-copy":          {Device{MTU: 1500, rxRing: 256, Features: Features{Known: true}}, root, copyDriver, 2048},
		"little memory":         {card("ice", 1500, 2048), terms{mode: Native, memlock: 24 << 20, mayCapture: true}, copyMemlock, 2048},
	} {
		s := chooseShape(c.device, c.terms)
		if s.copyWhy != c.why || s.Copy != (c.why != "") || s.BufferSize != c.buffer {
			t.Errorf("%s: got %+v, want buffers of %d and the reason %q", name, s, c.buffer, c.why)
		}
		if !s.Copy && (s.SpareBuffers <= c.device.rxRing || s.MultiBuffer) {
			t.Errorf("%s: %+v can starve the device or span buffers", name, s)
		}
		if s.outgrown(c.device) {
			t.Errorf("%s: %+v is outgrown at once", name, s)
		}
	}
}

// Before Linux 6.4 a client gets its socket unbound, and could choose the mode itself.
func TestUnboundSocketsOnlyWhereZeroCopyIsHarmless(t *testing.T) {
	for _, c := range []struct {
		device                        Device
		mapFirst, mayCapture, refused bool
	}{
		{Device{Driver: "ice"}, true, false, true},
		{Device{Driver: "unheard of"}, true, false, true},
		{card("virtio_net", 1500, 256), true, false, true},
		{Device{Driver: "ice"}, true, true, false},
		{Device{Driver: "ice"}, false, false, false},
		{Device{Driver: "virtio_net"}, true, false, false},
		{Device{Driver: "bnxt_en", Features: Features{Known: true}}, true, false, false},
	} {
		a := &Agent{cfg: Config{mapFirst: c.mapFirst}, device: c.device}
		l := &lease{conn: new(unixsock.Conn), shape: chooseShape(c.device, terms{mode: Generic, mayCapture: c.mayCapture})}
		if _, err := a.reserve(l, 0); errors.Is(err, ErrDenied) != c.refused {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestZeroCopyEndsWhenFramesMaySpanBuffers(t *testing.T) {
	s := chooseShape(card("ena", 1500, 1024), terms{mode: Native, asked: Native, mayCapture: true})
	for mtu, want := range map[int]bool{3046: false, 3047: true, 9001: true} {
		if got := s.outgrown(card("ena", mtu, 1024)); got != want {
			t.Errorf("outgrown at MTU %d is %v", mtu, got)
		}
	}
}

func TestHyperVGetsGenericMode(t *testing.T) {
	d := card("hv_netvsc", 1500, 9709)
	if mode, why := d.AutoMode(); mode != Generic || !strings.Contains(why, "virtual function") {
		t.Errorf("auto takes %s mode, since %s", mode, why)
	}
	_, err := (&Agent{device: d, cfg: Config{Mode: Native}}).attach()
	wantError(t, err, ErrUnsupported, "virtual function", "--mode generic")
}

func TestRemedyFitsTheDriver(t *testing.T) {
	gve, ena := card("gve", 1460, 1024), card("ena", 1500, 1024)
	gve.channels = channels{maxRx: 16, maxTx: 16, rx: 16, tx: 16}
	ena.channels = channels{maxCombined: 4, combined: 4}
	says := func(errno unix.Errno, words string) error { return fmt.Errorf("%w: %s", errno, words) }
	for _, c := range []struct {
		device Device
		err    error
		want   string
	}{
		{gve, unix.EINVAL, "ethtool -L eth0 rx 8 tx 8"},
		{gve, unix.EOPNOTSUPP, "lro off"},
		{gve, says(unix.EOPNOTSUPP, "gve: XDP is not supported when HW-GRO is on."), "rx-gro-hw off"},
		{gve, says(unix.EOPNOTSUPP, "gve: XDP is not supported for mtu 8896."), "mtu 1500"},
		{gve, says(unix.EOPNOTSUPP, "gve: XDP is not supported on this queue format."), "no remedy"},
		{ena, says(unix.EINVAL, "ena: no space for XDP queues"), "ethtool -L eth0 combined 2"},
		{ena, unix.EOPNOTSUPP, "no remedy"},
	} {
		got := nativeRemedy(c.device, c.err, "")
		if got == "" {
			got = "no remedy"
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s, %v: the remedy is %q, want %q", c.device.Driver, c.err, got, c.want)
		}
	}
}
