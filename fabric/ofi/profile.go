//go:build ofi && linux && cgo

package ofi

import (
	"maps"
	"slices"
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/region"
)

func init() {
	open := func(cfg transport.Config) (transport.Transport, error) { return rdma.Open(cfg, openDevice) }
	transport.Register("gni", open)
	transport.Register("ofi", open)
}

const (
	optionCookie       = "cookie"
	optionRegistration = "mr"

	everyRight = region.Read | region.Write | region.Atomic
)

// profile is what to ask of a provider, and what to beware of in it.
type profile struct {
	provider string
	domain   string // the device, or empty for the first
	// basic asks for basic registration: virtual addresses and the provider's keys.
	basic bool
	// overIP says that a fabric address is an IP address and port of this host, and
	// that no memory is registered.
	overIP bool
	// waitFD says that the wait descriptor has been seen to tell of all work.
	// That of sockets does not, and gni has none.
	waitFD bool
	// readAlign divides the address and the length of every read.
	readAlign int
	// offloaded is the rights that the provider serves. why explains the lack of any
	// to a user who might expect otherwise.
	offloaded region.Access
	why       string
	// maxPayload is the most that a packet carries.
	maxPayload int

	gni, cxi, efa bool
	// cookie is what peers must share to talk: gni's cookie, or cxi's VNI.
	hasCookie    bool
	cookie       uint32
	cookieSource string
	service      uint32 // cxi's; 0 until it is known
}

// describeCookie returns the provider's word for it, and how two jobs come to share one.
func (p *profile) describeCookie() (word, remedy string) {
	if p.cxi {
		return "VNI", shareVNI
	}
	return "gni cookie", shareCookie
}

// avoidCache follows the finding that libfabric caches registrations, which may then
// outlive their region or its pages. gni has a cache of its own, which is turned off.
func (p *profile) avoidCache() {
	if p.offloaded != 0 && !p.gni {
		p.offloaded, p.why = 0, "the peer's process serves RMA, since libfabric caches registrations; start the process with FI_MR_CACHE_MAX_COUNT=0"
	}
}

func newProfile(cfg *transport.Config) (*profile, error) {
	name := "gni"
	if cfg.Name != name {
		_, name, _ = strings.Cut(cfg.Name, ":")
	}
	name = strings.TrimSpace(name)
	if name == "" || strings.ContainsAny(name, "\x00^") || len(name) > maxName {
		return nil, transport.Faultf(transport.ErrInvalid, "the back end %q names no provider", cfg.Name).
			Try(`use "ofi:PROVIDER", such as "ofi:cxi" or "ofi:tcp;ofi_rxm"; fi_info -l lists them`)
	}
	// Software checks a key as an access begins, goes on after fi_close, and copies
	// where a fault ends the process. So only devices, which pin pages, get regions.
	p := &profile{provider: name, domain: cfg.Device, readAlign: 1, maxPayload: maxPayload}
	core, layer, _ := strings.Cut(strings.ToLower(name), ";")
	if layer == "ofi_rxd" || core == "udp" {
		return nil, transport.Faultf(transport.ErrUnsupported, "the provider %q is not supported: it has no congestion control, and crashes on atomics", name).
			Try(`use the "udp" back end, or "ofi:tcp;ofi_rxm"`)
	}
	known := []string{rdma.OptionAuthOnly, optionRegistration}
	switch core {
	case "tcp", "net":
		p.overIP, p.waitFD, p.domain = true, true, ""
	case "sockets":
		p.overIP, p.domain = true, ""
	case "cxi":
		p.cxi, p.offloaded = true, everyRight
		known = append(known, optionService, optionVNI)
		if err := p.findVNI(cfg.Options); err != nil {
			return nil, err
		}
	case "verbs":
		p.offloaded = region.Read | region.Write // rxm does atomics in software
	case "gni":
		p.gni, p.basic, p.readAlign, p.offloaded = true, true, gniReadAlign, everyRight
		known = []string{rdma.OptionAuthOnly, optionCookie, optionRegistration}
		if err := p.findCookie(cfg.Options); err != nil {
			return nil, err
		}
	case "efa":
		p.efa, p.maxPayload = true, efaPayload
		fallthrough // it may emulate RMA, and crashes on an atomic to a closed region
	default:
		p.why = "the peer's process serves RMA, since " + name + " is not known to stop an access when its region closes"
	}
	for _, option := range slices.Sorted(maps.Keys(cfg.Options)) {
		if !slices.Contains(known, option) {
			return nil, transport.Faultf(transport.ErrInvalid, "the %s back end has no option %q", cfg.Name, option).
				Try("it has %s", strings.Join(known, ", "))
		}
	}
	if mode, set := cfg.Options[optionRegistration]; set {
		switch strings.ToLower(strings.TrimSpace(mode)) {
		case "basic":
			p.basic = true
		case "auto":
		default:
			return nil, transport.Faultf(transport.ErrInvalid, "the option %s is %q", optionRegistration, mode).Try("use auto or basic")
		}
	}
	return p, nil
}
