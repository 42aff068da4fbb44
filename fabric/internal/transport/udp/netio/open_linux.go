package netio

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/mono"
)

// releaseTime is how long Open waits for an agent to let go of a dead process's port.
const releaseTime = 500 * time.Millisecond

// Open binds a port. It stays in the calling thread's network namespace,
// whichever goroutines use it later.
//
// In mode XDP it fails if AF_XDP cannot serve the interface that the Config
// names by device or address. Where it names none, each route's Path tells.
func Open(cfg Config) (Port, error) {
	queues, err := parseOptions(cfg.Options)
	if err != nil {
		return nil, err
	}
	p := &port{
		sleeper:  cfg.Poller,
		arrivals: make([]Arrival, 0, receiveBatch+errorBatch), claims: &claims{}, awaiting: map[uint64]*route{},
		log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), logged: map[string]bool{},
		noQueues: `the back end is "udp"; "auto" uses AF_XDP where xfab up has been run`,
	}
	if err = p.open(cfg); err == nil && cfg.Mode != UDP {
		err = p.startXDP(cfg, queues)
	}
	if err != nil {
		_ = p.release() // the first error is the one that matters
		return nil, err
	}
	p.monitor.start(func() {
		if p.queues != nil {
			p.queues.wake()
		}
		p.notify()
	})
	p.update()
	return p, nil
}

// parseOptions returns the most queues to take on an interface, or zero for all.
func parseOptions(options map[string]string) (queues int, err error) {
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if name != "queues" {
			return 0, transport.Faultf(transport.ErrInvalid, "there is no option %q", name).Try(`this back end has "queues", "shm" and "shm_dir", and "auto" also "tcp_listen" and "rails"`)
		}
		if queues, err = strconv.Atoi(strings.TrimSpace(options[name])); err != nil || queues < 1 {
			return 0, transport.Faultf(transport.ErrInvalid, "the option \"queues\" is %q", options[name]).
				Try("give a whole number from 1 up, or leave it out to take every free queue")
		}
	}
	return queues, nil
}

func (p *port) open(cfg Config) (err error) {
	if p.monitor, err = newMonitor(); err != nil {
		return err
	}
	p.host = p.monitor.host.Load()
	if cfg.Device != "" {
		i, err := p.host.find(cfg.Device)
		if err != nil {
			return err
		}
		p.only = i.index
	}
	ip := cfg.Listen.Addr().Unmap()
	if p.only, err = p.host.scope(ip, p.only); err != nil {
		return err
	}
	if p.only != 0 {
		p.onlyName = p.host.interfaces[p.only].name
		// Where the namespace cannot be held, as without /proc, the process's own must do.
		if namespace, err := agent.CurrentNamespace(); err == nil {
			p.namespace = &namespace
		}
	}
	// The kernel would also bind a multicast or broadcast address.
	listen := netip.AddrPortFrom(ip.WithZone(""), cfg.Listen.Port())
	if ip.IsValid() && !ip.IsUnspecified() && !p.host.owns(ip.WithZone("")) {
		return notOurAddress(ip)
	}
	for deadline := time.Now().Add(releaseTime); ; time.Sleep(releaseTime / 100) {
		p.socket, err = openSocket(listen, p.only, &p.drops)
		if !errors.Is(err, unix.EADDRINUSE) || time.Now().After(deadline) || !agent.MayHoldPorts() {
			break
		}
	}
	if err != nil {
		return err
	}
	if err = p.sleeper.Add(p.socket.fd); err != nil {
		return transport.SystemFault("prepare to sleep", err)
	}
	if p.socket.wildcard() {
		ip = p.dialable()
	} else if ip.Is6() && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(p.host.zone(p.only))
	}
	p.addr = netip.AddrPortFrom(ip, p.socket.bound.Port())
	return nil
}

// dialable is the address to tell peers, for a socket that takes them all.
func (p *port) dialable() netip.Addr {
	usable := func(ip netip.Addr, i iface) bool { return p.socket.reaches(ip) && (p.only == 0 || p.only == i.index) }
	return p.host.dialable(p.only, usable)
}

// Dialable is the address to tell peers, for a listener of another back end that
// takes every address, or every one of IPv4. device, if not empty, is their interface.
func Dialable(device string, onlyIPv4 bool) (netip.Addr, error) {
	h, err := readHost(new(netlink.Handle))
	var only iface
	if err == nil && device != "" {
		only, err = h.find(device)
	}
	if err != nil {
		return netip.Addr{}, err
	}
	return h.dialable(only.index, func(ip netip.Addr, i iface) bool {
		return (ip.Is4() || !onlyIPv4) && (device == "" || i.index == only.index)
	}), nil
}

// startXDP makes the claims that the Config already calls for, and leaves the rest to the queue client.
func (p *port) startXDP(cfg Config, queues int) (err error) {
	p.listensOn.Store(int64(p.only))
	named := func(h *host) int { return cmp.Or(int(p.listensOn.Load()), h.addresses[p.socket.bound.Addr()]) }
	everywhere := p.only == 0 && p.socket.wildcard()
	listens := func(i iface, h *host) bool { return cfg.Accepts && i.up() && (everywhere || i.index == named(h)) }
	request := agent.Request{Socket: p.socket.fd, Queues: queues, NeedQueue: cfg.Mode == XDP, Attach: cfg.Mode == XDP}
	if p.queues, err = newQueueClient(request, &p.monitor.host, listens, p.notify); err != nil {
		if cfg.Mode == XDP {
			return transport.Faultf(transport.ErrUnsupported, "%v", err).Try(`use the back end "auto"`)
		}
		p.noQueues = err.Error()
		p.logFallback("", p.noQueues)
		return nil
	}
	p.queues.log = p.log
	i, strict := p.host.interfaces[named(p.host)]
	if strict = strict && cfg.Mode == XDP; strict {
		if why := i.unfit(); why != "" {
			return &transport.Fault{Kind: transport.ErrUnsupported, Cause: why, Remedy: `or use the back end "auto"`}
		}
		p.queues.want(i.index, mono.Now())
	}
	p.queues.round(false)
	if strict {
		err = p.queues.claims[i.index].err
	} else if cfg.Mode == XDP && cfg.Accepts {
		err = p.queues.hopeless()
	}
	if err != nil {
		return &transport.Fault{Kind: refusalKind(err), Cause: err.Error()}
	}
	p.queues.running.Go(p.queues.run)
	return nil
}

// hopeless returns a refusal if no agent gave sockets and we cannot attach a program either.
func (c *queueClient) hopeless() error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if unix.Capget(&header, &sets[0]) != nil || sets[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0 {
		return nil
	}
	var refusal error = transport.Faultf(agent.ErrDenied, "AF_XDP needs an agent or privileges, and this process has neither").
		Try("run `sudo xfab up IFACE --xdp-group GROUP`, run as root, or use the back end \"auto\"")
	for _, cl := range c.claims {
		if cl.device != nil {
			return nil
		}
		if !errors.Is(cl.err, agent.ErrNoAgent) {
			refusal = cl.err
		}
	}
	return refusal
}

func refusalKind(err error) error {
	if errors.Is(err, agent.ErrDenied) {
		return errors.Join(transport.ErrUnsupported, os.ErrPermission)
	}
	return transport.ErrUnsupported
}
