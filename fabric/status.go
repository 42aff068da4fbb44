package fabric

import (
	"log/slog"

	"github.com/xfab-io/xfab/internal/host/status"
)

// publishStatus shows an endpoint and its services to "xfab status". family
// lists them, the endpoint first. withdraw waits for a snapshot under way, so
// its caller must not hold the endpoint's lock.
func publishStatus(family func() []*Endpoint, log *slog.Logger) (withdraw func()) {
	withdraw, err := status.Publish(func() []status.Endpoint {
		var all []status.Endpoint
		for i, e := range family() {
			all = append(all, endpointStatus(e, i > 0))
		}
		return all
	})
	if err == nil {
		return withdraw
	}
	log.Warn("xfab status will not show this endpoint", "error", err)
	return func() {}
}

func endpointStatus(e *Endpoint, service bool) status.Endpoint {
	s := e.Stats()
	out := status.Endpoint{
		Addr: e.Addr(), Backend: s.Backend, Service: service, Regions: s.Regions, Buffered: s.Buffered,
		Activity: activityStatus(s.Activity), Traffic: status.Traffic(s.Traffic), Drops: s.Drops,
	}
	for _, p := range e.Peers() {
		s, path := p.Stats(), p.Path()
		out.Peers = append(out.Peers, status.Peer{
			Addr: p.Addr(), Path: path.String(), Device: path.Device,
			Send: path.Send, Receive: path.Receive, Bulk: path.Bulk, Why: path.Why, MTU: path.MTU,
			RTTMicros: float64(s.RTT.Nanoseconds()) / 1e3, SilenceSeconds: s.Silence.Seconds(), Credit: s.Credit,
			Activity: activityStatus(s.Activity), Traffic: status.Traffic(s.Traffic),
		})
	}
	return out
}

func activityStatus(a Activity) status.Activity {
	out := status.Activity{
		MessagesSent: a.MessagesSent, MessagesReceived: a.MessagesReceived, Accesses: a.Accesses,
		CreditStalls: a.CreditStalls, Unreceived: a.Unreceived, Pending: a.Pending,
	}
	if op := a.Oldest; op != (PendingOp{}) {
		out.Oldest = &status.Operation{Kind: op.Kind.String(), Tag: op.Tag, Len: op.Len, AgeSeconds: op.Age.Seconds(), Waiting: op.Waiting}
		if op.Peer != nil {
			out.Oldest.Peer = op.Peer.Addr()
		}
	}
	return out
}
