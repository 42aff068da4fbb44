package fabric

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/internal/host/status"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// maxName bounds Config.Name.
	maxName = 128
	// roundTripWait is how long a snapshot waits for the round trips that it has timed.
	// One that takes longer shows in the next.
	roundTripWait = 2 * time.Millisecond
	// peersPerTurn is how many peers a snapshot goes through before it lets go of the lock.
	peersPerTurn = 64
)

// publishStatus shows an endpoint and its services to "xfab status". withdraw waits
// for a snapshot under way, so its caller must not hold the endpoint's lock.
func (e *Endpoint) publishStatus(cfg *Config) (withdraw func()) {
	name := strings.TrimSpace(cfg.Name)
	if name == "" && len(os.Args) > 0 {
		name = filepath.Base(os.Args[0])
	}
	listen, err := parseAddress(cfg.Listen)
	common := status.Endpoint{Name: name, FixedPort: cfg.Listen != "" && err == nil && listen.port != 0}
	if withdraw, err = status.Publish(func() []status.Endpoint { return e.snapshot(common) }); err != nil {
		cfg.Logger.Warn("xfab status will not show this endpoint", "error", err)
	}
	return withdraw
}

// snapshot describes the endpoint and then its named services.
func (e *Endpoint) snapshot(common status.Endpoint) []status.Endpoint {
	d := e.driver
	all, peers := e.snapshotServices(common)
	timed := false
	d.visit(slices.Concat(peers...), func(p *engine.Peer) { timed = p.TimeRoundTrip(mono.Now()) || timed })
	if timed {
		time.Sleep(roundTripWait)
	}
	for i := range all {
		d.visit(peers[i], func(p *engine.Peer) { all[i].Peers = append(all[i].Peers, peerStatus(p)) })
	}
	return all
}

// snapshotServices holds the lock throughout, so that a service that closes is counted once.
func (e *Endpoint) snapshotServices(common status.Endpoint) (all []status.Endpoint, peers [][]*engine.Peer) {
	d := e.driver
	d.enter()
	defer d.unlock()
	s := d.sharedStats()
	common.Addr, common.Backend, common.Regions, common.Buffered = e.addr, s.Backend, s.Regions, s.Buffered
	common.Traffic, common.Drops, common.Lost = status.Traffic(s.Traffic), s.Drops, s.Lost
	all, peers = []status.Endpoint{common}, [][]*engine.Peer{e.service.Peers()}
	own := e.service.Activity()
	own.Counts.Add(e.closedServices)
	for service := range d.engine.Services {
		switch owner := service.Owner.(*Endpoint); {
		case owner == e:
		case owner.addr == "":
			own.Add(service.Activity())
			peers[0] = append(peers[0], service.Peers()...)
		default:
			common.Addr, common.Service, common.Activity = owner.addr, true, activityStatus(service.Activity())
			all, peers = append(all, common), append(peers, service.Peers())
		}
	}
	all[0].Activity = activityStatus(own)
	return all, peers
}

// visit calls f, under the lock, for each of the peers that has not ended.
func (d *driver) visit(peers []*engine.Peer, f func(*engine.Peer)) {
	for some := range slices.Chunk(peers, peersPerTurn) {
		d.enter()
		for _, p := range some {
			if p.Err() == nil && !d.stopped {
				f(p)
			}
		}
		d.leave()
	}
}

func peerStatus(p *engine.Peer) status.Peer {
	info := p.Info()
	return status.Peer{
		Addr: publicPeer(p).addr, Service: p.RemoteService(), Path: pathOf(info).String(), Device: info.Device,
		Send: info.Send, Receive: info.Receive, Bulk: info.Bulk, Why: info.Why, MTU: info.MTU, Idle: info.Idle,
		RTTMicros: float64(cmp.Or(info.RTT, p.RoundTrip())) / 1e3, SilenceSeconds: info.Silence.Seconds(), Credit: p.Credit(),
		HeldUp: backlogStatus(p.HeldUp()), HoldsUp: backlogStatus(p.HoldsUp()),
		Activity: activityStatus(p.Activity()), Traffic: status.Traffic(info.Traffic),
	}
}

func backlogStatus(b engine.Backlog) *status.Backlog {
	if b.Messages == 0 {
		return nil
	}
	return &status.Backlog{Messages: b.Messages, AgeSeconds: b.Age.Seconds()}
}

func activityStatus(a engine.Activity) status.Activity {
	out := status.Activity{
		MessagesSent: a.Sent, MessagesReceived: a.Received, Accesses: a.Accesses, Served: a.Served, ServedDirect: a.ServedDirect,
		BytesSent: a.BytesSent, BytesReceived: a.BytesReceived, CreditStalls: a.Stalls,
		Unreceived: a.Unreceived, UnreceivedSeconds: a.UnreceivedAge.Seconds(), Pending: a.Pending,
	}
	if op := publicActivity(a).Oldest; op != (PendingOp{}) {
		out.Oldest = &status.Operation{
			Kind: op.Kind.String(), Peer: op.Peer.Addr(), Tag: op.Tag, Len: op.Len, AgeSeconds: op.Age.Seconds(), Waiting: op.Waiting,
		}
	}
	return out
}
