package tcp

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/internal/mono"
)

// route is one session's use of a link.
type route struct {
	link *link
	path netio.Path
	// quote is its latest keepalive, by which an error finds the session.
	quote     []byte
	entry     bpf.Session
	routeLink container.Link[route]
}

func (p *tunnel) Route(_ uint64, remote netip.AddrPort, from *netio.Arrival) (netio.Route, error) {
	r := new(route)
	r.join(p.linkTo(remote, from == nil))
	return r, nil
}

func (r *route) join(l *link) {
	if r.link = l; l.socket != nil {
		l.joinSession()
	}
	l.routes.Push(&r.routeLink, r)
	r.describe()
}

func (r *route) describe() {
	l, p := r.link, r.link.tunnel
	obstacle := netio.Obstacle{Reason: netio.Declined}
	switch {
	case p.t.cfg.Name == "tcp":
	case l.dialer:
		obstacle.Why = fmt.Sprintf("UDP had no answer, so TCP carries everything: have firewalls pass UDP port %d", l.remote.Port())
	default:
		obstacle.Why = "the peer has dialled by TCP, which carries everything"
	}
	r.path = netio.Path{Obstacle: obstacle, Inbound: obstacle, MaxFrame: maxPacket, MaxKernel: maxPacket}
	if p.addresses == nil && l.heard {
		_ = p.t.inNamespace(func() (err error) { // Without them the device has no name.
			p.addresses, err = localAddresses()
			return err
		})
	}
	if at := slices.IndexFunc(p.addresses, func(a localRail) bool { return a.prefix.Addr() == l.ours }); at >= 0 {
		r.path.Device = p.addresses[at].device
	}
}

func (r *route) Keepalive(_ mono.Time, data []byte) {
	r.quote = append(r.quote[:0], data...)
	r.link.send(data)
}

func (r *route) Move(remote netip.AddrPort, from *netio.Arrival) error {
	r.Close()
	r.join(r.link.tunnel.linkTo(remote, from == nil))
	return nil
}

// Close leaves the connection for a while, to deliver the session's last packets.
func (r *route) Close() {
	r.routeLink.Remove()
	switch l := r.link; {
	case l.routes.Len() > 0:
	case l.socket != nil && l.heard:
		l.awaitSession()
	default:
		l.disconnect(0)
	}
}

func (r *route) Path() *netio.Path                              { return &r.path }
func (r *route) Buffer(_ netio.Via, size int) []byte            { return r.link.room(size) }
func (r *route) Commit(n int)                                   { r.link.commit(n) }
func (r *route) Renew(mono.Time, time.Duration, *netio.Arrival) {}
func (r *route) Serve(bool)                                     {}
func (r *route) Entry() *bpf.Session                            { return &r.entry }
