//go:build verbs && linux && cgo

package verbs

import (
	"bytes"
	"errors"

	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// A device has only seven retries to span PeerTimeout, so the next may come long
// after an outage has ended. A probe finds that out sooner. It is a request to the
// connection manager's datagram service, which needs no queue pair, and carries
// the link's token. A listener that has the link rejects it with the same token.

// token is the dialer's random name for a link.
type token [8]byte

// listenForProbes follows the listener's Bind.
func (d *device) listenForProbes() (err error) {
	if d.probeListener, err = d.events.NewDatagramID(); err != nil {
		return err
	}
	local := d.listener.Local()
	if local.Addr().Is6() {
		err = d.probeListener.AllowBothFamilies()
	}
	return errors.Join(err, d.probeListener.Bind(local), d.probeListener.Listen(d.cfg.MaxConns))
}

func (l *link) Probe() {
	if !l.lookup.to.IsValid() { // only a dialer knows the other's port
		return
	}
	id, err := l.device.withTOS(l.device.events.NewDatagramID())
	if err != nil {
		return
	}
	l.device.probes[id] = l
	if id.ResolveAddr(l.lookup.from, l.lookup.to, l.device.cfg.PeerTimeout/32) != nil {
		l.device.endProbe(id)
	}
}

// handleProbe takes the events of datagram IDs. A probe that fails says nothing.
func (d *device) handleProbe(e ibv.Event) {
	if e.Kind == ibv.ConnectRequest {
		for _, l := range d.links {
			if l.events != nil && bytes.HasPrefix(e.Private, l.token[:]) {
				e.ID.Reject(l.token[:])
				l.events.Alive()
				break
			}
		}
		e.ID.Close()
		return
	}
	switch l := d.probes[e.ID]; {
	case l == nil:
	case e.Kind == ibv.AddrResolved && e.ID.ResolveRoute(d.cfg.PeerTimeout) == nil:
	case e.Kind == ibv.RouteResolved && e.ID.Connect(ibv.Params{Private: l.token[:]}) == nil:
	default:
		d.endProbe(e.ID)
		if bytes.HasPrefix(e.Private, l.token[:]) {
			l.events.Alive()
		}
	}
}

func (d *device) endProbe(id ibv.ID) {
	delete(d.probes, id)
	id.Close()
}
