package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/rma"
)

const (
	// stepTimeout bounds a lookup or a probe.
	stepTimeout = 10 * time.Second
	// pathTimeout is how long a session is given to get its lease and find its MTU.
	pathTimeout = 3 * time.Second
	// longProbe is enough to be sent as a long transfer.
	longProbe = 256 << 10
)

const secretRemedy = "give --secret-file if, and only if, the endpoint has a secret"

// examinePath goes through the steps of reaching addr, and stops at the first that fails.
func examinePath(ctx context.Context, f *findings, addr string, secret []byte) error {
	host, port := splitAddress(addr)
	lookup, cancel := context.WithTimeout(ctx, stepTimeout)
	ips, err := resolve(lookup, host)
	cancel()
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		// Connect tells at once if the address is malformed.
		moment, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if _, err := dialProbe(moment, "udp", addr, secret); errors.Is(err, fabric.ErrInvalid) {
			return usagef("%s", causeOf(err))
		}
		f.fail("name", cmp.Or(err, portErr).Error(), "check the spelling, DNS and /etc/hosts, or give an IP address")
		return nil
	}
	if list := strings.Trim(fmt.Sprint(ips), "[]"); list == host {
		f.ok("name", "%s needs no lookup", host)
	} else {
		f.ok("name", "%s is %s", host, list)
	}

	byTCP, stop := dialMeanwhile(ctx, "tcp", addr, secret)
	defer stop()
	p, err := dialProbe(ctx, "udp", addr, secret)
	if errors.Is(err, fabric.ErrInvalid) {
		return usagef("%s", causeOf(err))
	}
	if err == nil {
		defer p.close()
		if reached, err := netip.ParseAddrPort(p.peer.Addr()); err == nil {
			ips = []netip.Addr{reached.Addr()}
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// The attempt has made the kernel look for the neighbour.
	route, reachable := examineRoutes(f, ips)
	noUDP := errors.Is(err, fabric.ErrUnreachable) || errors.Is(err, fabric.ErrRefused)
	if noUDP && reachable && examineTCPAlone(ctx, f, byTCP, port, err) {
		return nil
	}
	switch {
	case err == nil:
		f.ok("handshake", "%s admitted us", p.peer.Addr())
		if examineKernelLane(ctx, f, p) && !examineSharedMemory(ctx, f, addr, secret) {
			examineXDPLane(ctx, f, addr, secret, p.peer.Path().Device)
			examineBulk(ctx, f, addr, secret)
			examineMTU(ctx, f, p, route)
		}
	case errors.Is(err, fabric.ErrRejected):
		f.ok("handshake", "the endpoint answered, and turned the doctor away: %s", causeOf(err))
		f.note("links", "not checked", "run 'xfab bench' there, which admits the doctor")
	case errors.Is(err, fabric.ErrRefused):
		f.fail("handshake", causeOf(err), fmt.Sprintf("there, 'sudo xfab status' shows what listens, and 'xfab bench --listen :%s' gives the doctor something to reach", port))
	case errors.Is(err, fabric.ErrAuth):
		f.fail("handshake", causeOf(err), secretRemedy)
	case errors.Is(err, fabric.ErrUnreachable) && reachable:
		f.fail("handshake", fmt.Sprintf("no answer from UDP port %s, nor a session by TCP: %s", port, causeOf(err)),
			fmt.Sprintf("open UDP port %s in that host's firewall and any security group between, and there run 'xfab bench --listen :%[1]s'", port))
	case reachable:
		f.fail("handshake", causeOf(err), "")
	}
	return nil
}

// splitAddress only finds the parts. Whether they are valid is for Connect to say.
func splitAddress(addr string) (host, port string) {
	addr, _, _ = strings.Cut(strings.Trim(addr, " \t\r\n\u00a0\ufeff\u200b"), "/")
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return strings.Trim(addr, "[]"), strconv.Itoa(fabric.DefaultPort)
	}
	return host, port
}

func resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil // with its zone, which a lookup would drop
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range ips {
		ips[i] = ips[i].Unmap()
	}
	return ips, err
}

// examineRoutes returns the first route whose next hop answers. Those before it are only warned of.
func examineRoutes(f *findings, ips []netip.Addr) (_ netlink.Route, reachable bool) {
	for i, ip := range ips {
		complain := f.warn
		if i == len(ips)-1 {
			complain = f.fail
		}
		routes, err := netlink.RouteGetWithOptions(ip.AsSlice(), &netlink.RouteGetOptions{Oif: ip.Zone()})
		if err != nil || len(routes) == 0 {
			complain("route", fmt.Sprintf("none to %s: %v", ip, err), "add one (ip route add), or bring its interface up")
			continue
		}
		r := routes[0]
		iface, err := net.InterfaceByIndex(r.LinkIndex)
		if err != nil {
			complain("route", err.Error(), "run the doctor again")
			continue
		}
		r.MTU = iface.MTU // the route's own may be what the kernel has just learnt of the path
		hop, via := net.IP(ip.AsSlice()), ""
		if r.Gw != nil {
			hop, via = r.Gw, " via "+r.Gw.String()
		}
		f.ok("route", "to %s%s on %s, from %s", ip, via, iface.Name, r.Src)

		switch n := findNeighbour(r.LinkIndex, hop); {
		case r.Type == unix.RTN_LOCAL:
			f.ok("neighbour", "none is needed: that is this host")
		case iface.HardwareAddr == nil || r.Via != nil:
			f.ok("neighbour", "left to the kernel")
		case n.HardwareAddr != nil && n.State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) == 0:
			f.ok("neighbour", "%s is at %s", hop, n.HardwareAddr)
		default:
			complain("neighbour", fmt.Sprintf("%s does not answer on %s", hop, iface.Name), "check that it is running, has that address, and is on the same network or VLAN")
			continue
		}
		return r, true
	}
	return netlink.Route{}, false
}

func findNeighbour(ifindex int, ip net.IP) netlink.Neigh {
	all, _ := netlink.NeighList(ifindex, netlink.FAMILY_ALL) // a partial list will do
	for _, n := range all {
		if n.IP.Equal(ip) {
			return n
		}
	}
	return netlink.Neigh{}
}

func examineKernelLane(ctx context.Context, f *findings, p *probe) (works bool) {
	rtt, err := p.bestRoundTrip(ctx)
	if err != nil {
		f.fail("kernel UDP", causeOf(err), "the handshake passed and later packets did not: look for a firewall or NAT that forgets UDP flows")
		return false
	}
	if err := p.roundTrip(ctx, longProbe); err != nil {
		f.fail("kernel UDP", "short packets pass, but a long transfer does not: "+causeOf(err), "let packets of 1,280 bytes through, and lift any rate limit on UDP")
		return false
	}
	f.ok("kernel UDP", "round trip %s, and a long transfer passes", roughly(rtt.Seconds()))
	return true
}

// examineSharedMemory reports whether that carries the traffic. Where it does not, the path says why.
func examineSharedMemory(ctx context.Context, f *findings, addr string, secret []byte) bool {
	const topic = "shared memory"
	p, err := dialProbe(ctx, "auto", addr, secret)
	if err != nil {
		return false
	}
	defer p.close()
	if p.peer.Path().Send != "shm" {
		return false
	}
	if rtt, err := p.bestRoundTrip(ctx); err != nil {
		f.fail(topic, causeOf(err), "use the back end udp meanwhile")
	} else {
		f.ok(topic, "round trip %s; the peer is on this host", roughly(rtt.Seconds()))
	}
	return true
}

func examineXDPLane(ctx context.Context, f *findings, addr string, secret []byte, device string) {
	const topic = "AF_XDP link"
	var served *agent.Status
	if d, err := agent.FindDevice(device); err == nil && d.MAC != nil {
		if s, err := agent.Query(d.Index); err == nil {
			served = &s
		}
		if why, remedy := obstacle(d, served); why != "" {
			f.warn(topic, why, remedy)
			return
		}
	}
	p, err := dialProbe(ctx, "auto", addr, secret)
	if err != nil {
		f.fail(topic, causeOf(err), "use the back end udp meanwhile")
		return
	}
	defer p.close()
	fast := func(path fabric.Path) bool {
		return path.Send == "xdp" && path.Receive == "xdp" || path.Receive == "ring"
	}
	path, err := p.awaitPath(ctx, 8, func(path fabric.Path) bool { return served == nil || fast(path) })
	var rtt time.Duration
	if err == nil {
		rtt, err = p.bestRoundTrip(ctx)
	}
	switch {
	case err != nil:
		f.fail(topic, causeOf(err), "use the back end udp meanwhile")
	case !fast(path):
		f.warn(topic, "traffic takes "+path.String(), "")
	case path.Receive == "ring":
		f.ok("ring", "round trip %s, by %s", roughly(rtt.Seconds()), path)
	default:
		f.ok(topic, "round trip %s, both ways on %s; 'xfab status' there tells of that end", roughly(rtt.Seconds()), path.Device)
	}
}

// examineTCPAlone reports whether the endpoint answers by TCP, where UDP has failed with udpErr.
func examineTCPAlone(ctx context.Context, f *findings, dial func() (*probe, error), port string, udpErr error) bool {
	p, err := dial()
	if err != nil && !errors.Is(err, fabric.ErrRejected) && !errors.Is(err, fabric.ErrAuth) {
		return false
	}
	f.warn("handshake", fmt.Sprintf("no answer from UDP port %s: %s", port, causeOf(udpErr)),
		fmt.Sprintf("for the fast paths, open UDP port %s in that host's firewall and any security group between", port))
	switch {
	case errors.Is(err, fabric.ErrAuth):
		f.fail("TCP", causeOf(err), secretRemedy)
		return true
	case err != nil:
		f.ok("TCP", "the endpoint answered, and turned the doctor away: %s", causeOf(err))
		return true
	}
	rtt, err := p.bestRoundTrip(ctx)
	if err == nil {
		err = p.roundTrip(ctx, longProbe)
	}
	if err != nil {
		f.fail("TCP", causeOf(err), "")
	} else {
		f.ok("TCP", "%s admitted us, so TCP carries everything: round trip %s", p.peer.Addr(), roughly(rtt.Seconds()))
	}
	return true
}

// examineBulk moves long transfers until a TCP connection has carried some.
func examineBulk(ctx context.Context, f *findings, addr string, secret []byte) {
	const topic = "TCP"
	p, err := dialProbe(ctx, "auto", addr, secret)
	if err != nil {
		f.fail(topic, causeOf(err), "use the back end udp meanwhile")
		return
	}
	defer p.close()
	carried := func(path fabric.Path) bool { return path.Bulk == "tcp" && p.peer.Stats().SentTCP > 0 }
	switch path, err := p.awaitPath(ctx, longProbe, carried); {
	case err != nil:
		f.fail(topic, causeOf(err), "set the option tcp_listen to off meanwhile")
	case carried(path):
		f.ok(topic, "carries long transfers")
	default:
		f.warn(topic, "long transfers are slower without it, and take "+path.String(),
			"there, fix the port with XFAB_TCP_LISTEN ('xfab bench' takes its UDP port's number), and open it in the firewall")
	}
}

func examineMTU(ctx context.Context, f *findings, p *probe, route netlink.Route) {
	path, err := p.awaitPath(ctx, longProbe, func(path fabric.Path) bool { return path.MTU >= route.MTU || route.Type == unix.RTN_LOCAL })
	switch {
	case err != nil:
		f.fail("path MTU", causeOf(err), "")
	case path.MTU < route.MTU && route.Type != unix.RTN_LOCAL:
		f.warn("path MTU", fmt.Sprintf("%d was seen to pass, less than this host's %d", path.MTU, route.MTU), "xfab adapts; for more speed, raise the MTU of the far end or of what lies between")
	default:
		f.ok("path MTU", "%d", path.MTU)
	}
}

// probe is a connection that exercises any endpoint without troubling its
// program: it writes with a key that the endpoint never gave, and is refused.
type probe struct {
	endpoint *fabric.Endpoint
	peer     *fabric.Peer
	region   *rma.Region
}

func dialProbe(ctx context.Context, backend, addr string, secret []byte) (*probe, error) {
	e, err := fabric.Open(fabric.Config{Backend: backend, Secret: secret})
	if err != nil {
		return nil, err
	}
	p := &probe{endpoint: e}
	if p.region, err = e.Register(make([]byte, longProbe), rma.Write); err == nil {
		p.peer, err = e.Connect(ctx, addr, []byte(bench.Greeting))
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// dialMeanwhile starts dialProbe, so that its timeout runs beside another's. stop ends it, and closes the probe.
func dialMeanwhile(ctx context.Context, backend, addr string, secret []byte) (result func() (*probe, error), stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	result = sync.OnceValues(func() (*probe, error) { return dialProbe(ctx, backend, addr, secret) })
	timer := time.AfterFunc(time.Second, func() { _, _ = result() }) // Where UDP answers, it is never needed.
	return result, func() {
		timer.Stop()
		cancel()
		if p, err := result(); err == nil {
			p.close()
		}
	}
}

func (p *probe) close() { _ = p.endpoint.Close() } // it sent nothing that matters

func (p *probe) roundTrip(ctx context.Context, size int) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := p.peer.Write(ctx, p.region.Key(), 0, p.region.Bytes()[:size]); !errors.Is(err, rma.ErrBadKey) {
		return err
	}
	return nil
}

func (p *probe) bestRoundTrip(ctx context.Context) (time.Duration, error) {
	best := stepTimeout
	for i, began := 0, time.Now(); i < 100 && time.Since(began) < time.Second; i++ {
		start := time.Now()
		if err := p.roundTrip(ctx, 8); err != nil {
			return 0, err
		}
		best = min(best, time.Since(start))
	}
	return best, nil
}

// awaitPath keeps a little traffic going until the path is good, or has had its time.
func (p *probe) awaitPath(ctx context.Context, size int, good func(fabric.Path) bool) (fabric.Path, error) {
	for deadline := time.Now().Add(pathTimeout); ; time.Sleep(20 * time.Millisecond) {
		err := p.roundTrip(ctx, size)
		if path := p.peer.Path(); err != nil || good(path) || time.Now().After(deadline) {
			return path, err
		}
	}
}
