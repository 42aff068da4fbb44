//go:build verbs && linux && cgo

package verbs

import (
	"errors"
	"maps"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

const (
	name      = "verbs"
	optionTOS = "tos"
)

func init() {
	transport.Register(name, func(cfg transport.Config) (transport.Transport, error) { return rdma.Open(cfg, open) })
}

// localAddress is an IP address of this host that an RDMA device serves.
type localAddress struct {
	ip      netip.Addr
	netdev  string
	context ibv.Context
}

func open(cfg transport.Config, worker *rdma.Worker, incoming func(rdma.Link) rdma.LinkEvents) (rdma.Device, error) {
	for _, option := range slices.Sorted(maps.Keys(cfg.Options)) {
		if option != optionTOS {
			return nil, transport.Faultf(transport.ErrInvalid, "the verbs back end has no option %q", option).
				Try("it has %s, %s", rdma.OptionAuthOnly, optionTOS)
		}
	}
	tos, err := rdma.Number(cfg.Options, optionTOS, 0, math.MaxUint8)
	if err != nil {
		return nil, err
	}
	if err := ibv.Load(); err != nil {
		return nil, transport.Faultf(transport.ErrUnsupported, "the RDMA libraries cannot be loaded (%v)", err).
			Try("install them: apt-get install librdmacm1 ibverbs-providers")
	}
	events, err := ibv.NewChannel()
	if err != nil {
		return nil, explainNoChannel(err)
	}
	d := &device{
		cfg: cfg, worker: worker, incoming: incoming, events: events, tos: tos,
		links: map[ibv.ID]*link{}, probes: map[ibv.ID]*link{}, opening: map[ibv.Context][]func(*adapter, error){},
	}
	if err := d.start(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// withTOS gives a new ID the type of service by which a RoCE network picks its lossless
// class. There the dialer's goes with its request, and holds in both directions.
func (d *device) withTOS(id ibv.ID, err error) (ibv.ID, error) {
	if err != nil || d.tos < 0 {
		return id, err
	}
	if err := id.SetTOS(uint8(d.tos)); err != nil {
		id.Close()
		return ibv.ID{}, err
	}
	return id, nil
}

func explainNoChannel(err error) error {
	devices, _ := os.ReadDir("/sys/class/infiniband")
	switch access := unix.Access("/dev/infiniband/rdma_cm", unix.R_OK|unix.W_OK); {
	case len(devices) == 0:
		return transport.Faultf(transport.ErrUnsupported, "this host has no RDMA device").
			Try("use another back end, or add Soft-RoCE: rdma link add rxe0 type rxe netdev IFACE")
	case errors.Is(access, syscall.ENOENT):
		return transport.Faultf(transport.ErrUnsupported, "/dev/infiniband/rdma_cm is missing").
			Try("run modprobe rdma_ucm, and give a container all of /dev/infiniband")
	case access != nil:
		return transport.Faultf(transport.ErrUnsupported, "/dev/infiniband/rdma_cm cannot be opened: %v", access).
			Try("let this user read and write the files in /dev/infiniband")
	case errors.Is(err, syscall.ENODEV):
		return transport.Faultf(transport.ErrUnsupported, "libibverbs cannot use the RDMA device %s", devices[0].Name()).
			Try("install its driver: apt-get install ibverbs-providers")
	}
	return explain("reach the RDMA connection manager", err)
}

func (d *device) start() (err error) {
	if err = d.cfg.Poller.Add(d.events.FD()); err != nil {
		return err
	}
	d.eventPoll[0] = unix.PollFd{Fd: int32(d.events.FD()), Events: unix.POLLIN}
	if d.locals, err = d.findAddresses(); err != nil {
		return err
	}
	home, err := d.bind()
	if err != nil {
		return err
	}
	if d.incoming != nil {
		if err := d.listenForProbes(); err != nil {
			d.cfg.Logger.Warn("the RDMA datagram port cannot be had, so an outage of nearly PeerTimeout may lose peers", "addr", d.addr, "cause", err)
		}
	}
	// Other adapters open with their first link. This one shows now what is amiss.
	a := d.newAdapter(home)
	return d.add(a, a.open())
}

// findAddresses lists the usable addresses, the best first. Only the connection
// manager knows every way for an address to lead to a device, so it is asked.
func (d *device) findAddresses() ([]localAddress, error) {
	netdevs, err := net.Interfaces()
	if err != nil {
		return nil, explain("list the network interfaces", err)
	}
	var all []localAddress
	for _, netdev := range netdevs {
		if netdev.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, _ := netdev.Addrs() // one that has just gone has none
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			if err != nil || !prefix.Addr().IsGlobalUnicast() {
				continue
			}
			if context, ok := d.contextAt(prefix.Addr()); ok {
				all = append(all, localAddress{prefix.Addr(), netdev.Name, context})
			}
		}
	}
	if len(all) == 0 {
		return nil, transport.Faultf(transport.ErrUnsupported, "no RDMA device of this host has an IP address").
			Try("bring up, and give an address to, an interface that \"rdma link\" lists")
	}
	slices.SortStableFunc(all, func(a, b localAddress) int { return a.ip.BitLen() - b.ip.BitLen() })
	chosen := slices.DeleteFunc(slices.Clone(all), func(a localAddress) bool {
		return d.cfg.Device != "" && d.cfg.Device != a.netdev && d.cfg.Device != a.context.Name()
	})
	if len(chosen) == 0 {
		return nil, transport.Faultf(transport.ErrInvalid, "%q is neither an RDMA device with an IP address nor the interface of one", d.cfg.Device).
			Try("there are: %s", describe(all))
	}
	return chosen, nil
}

func (d *device) contextAt(ip netip.Addr) (ibv.Context, bool) {
	id, err := d.events.NewID()
	if err != nil {
		return ibv.Context{}, false
	}
	defer id.Close()
	if id.Bind(netip.AddrPortFrom(ip, 0)) != nil {
		return ibv.Context{}, false
	}
	return id.Context()
}

func describe(locals []localAddress) string {
	var words []string
	for _, a := range locals {
		words = append(words, a.ip.String()+" ("+a.netdev+", "+a.context.Name()+")")
	}
	return strings.Join(words, ", ")
}

// bind reserves the port, listens if peers are accepted, and returns the device behind Addr.
func (d *device) bind() (home ibv.Context, err error) {
	if d.listener, err = d.withTOS(d.events.NewID()); err != nil {
		return home, explain("make an RDMA listener", err)
	}
	ip, port := d.cfg.Listen.Addr().Unmap(), d.cfg.Listen.Port()
	public := d.locals[0]
	switch {
	case ip.IsValid() && !ip.IsUnspecified():
		i := slices.IndexFunc(d.locals, func(a localAddress) bool { return a.ip == ip })
		if i < 0 {
			return home, transport.Faultf(transport.ErrInvalid, "cannot listen at %s, which is not the address of a usable RDMA device", ip).
				Try("there are: %s", describe(d.locals))
		}
		public = d.locals[i]
		err = d.listener.Bind(netip.AddrPortFrom(ip, port))
	case d.cfg.Device != "":
		err = d.listener.Bind(netip.AddrPortFrom(public.ip, port))
	case ip.Is4():
		err = d.listener.Bind(netip.AddrPortFrom(ip, port))
	default:
		err = errors.Join(d.listener.AllowBothFamilies(), d.listener.Bind(netip.AddrPortFrom(netip.IPv6Unspecified(), port)))
		if errors.Is(err, syscall.EAFNOSUPPORT) {
			err = d.listener.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
		}
	}
	if err == nil && d.incoming != nil {
		err = d.listener.Listen(d.cfg.MaxConns)
	}
	switch {
	case errors.Is(err, syscall.EADDRINUSE), errors.Is(err, syscall.EADDRNOTAVAIL):
		return home, transport.Faultf(syscall.EADDRINUSE, "RDMA port %d is in use", port).
			Try("choose another, or find its owner: rdma resource show cm_id")
	case errors.Is(err, syscall.EACCES):
		return home, transport.Faultf(syscall.EACCES, "RDMA port %d is for privileged programs", port).Try("choose one above 1023")
	case err != nil:
		return home, explain("listen for RDMA connections", err)
	}
	d.addr = netip.AddrPortFrom(public.ip, d.listener.Local().Port())
	return public.context, nil
}
