package tcp

import (
	"net/netip"
	"runtime"
	"slices"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// A rail that has failed is dialled again while long data flows, after a pause that doubles between these.
const minRedial, maxRedial = 50 * time.Millisecond, 3 * time.Second

// rail is the dialer's plan for one subflow.
type rail struct {
	local  netip.Addr
	device string
	remote netip.AddrPort

	subflow *subflow
	why     reason // for which the last one ended, until the next is open
	dialAt  mono.Time
	pause   time.Duration
}

// planRails joins each of our further rails to one of the peer's: on the same subnet, or else
// in the same place in its list, or else to the session's own address. Only an endpoint that has
// rails thus connects to an address that a peer has named.
func (b *bulk) planRails(port uint16, theirs []netip.Addr) {
	t, remote := b.t, b.conn.Info().Remote.Addr()
	plans := []rail{{local: t.cfg.Listen.Addr(), device: t.cfg.Device, remote: netip.AddrPortFrom(remote, port)}}
	for i, ours := range t.rails {
		to := remote
		if at := slices.IndexFunc(theirs, ours.prefix.Contains); i < len(theirs) && (at < 0 || ours.prefix.Contains(theirs[i])) {
			to = theirs[i]
		} else if at >= 0 {
			to = theirs[at]
		}
		plans = append(plans, rail{local: ours.prefix.Addr(), device: ours.device, remote: netip.AddrPortFrom(to, port)})
	}
	// Clouds cap one flow, and one core copies only so much. Half the processors are left to the program.
	for range max(1, min(runtime.GOMAXPROCS(0)/2, 4)/len(plans)) {
		for _, plan := range plans {
			b.rails = append(b.rails, &plan)
		}
	}
}

// dial starts the subflows that are missing and due.
func (b *bulk) dial() {
	t := b.t
	for _, r := range b.rails {
		if r.subflow != nil {
			continue
		}
		if t.readClock(); t.now < r.dialAt || b.closed {
			continue
		}
		if t.subflows.Len() >= t.maxSubflows {
			r.failed(t.now, reason{kind: tooMany})
			b.refuse(r.why)
			continue
		}
		b.lastNumber++
		f := &subflow{bulk: b, rail: r, number: b.lastNumber, hello: newHello(forChunks, b.id, b.lastNumber)}
		s, err := t.connect(r.local, r.device, r.remote, f)
		if err != nil {
			r.failed(t.now, failure(cannotConnect, err))
			b.refuse(r.why)
			continue
		}
		b.key.sign(f.hello[:], nil)
		f.start(s)
		r.subflow = f
		s.expireAfter(time.Second + 2*f.stallTimeout())
	}
}

func (r *rail) failed(now mono.Time, why reason) {
	if now.Sub(r.dialAt) > 2*maxRedial {
		r.pause = 0
	}
	r.pause = min(max(2*r.pause, minRedial), maxRedial)
	r.subflow, r.why, r.dialAt = nil, why, now.Add(r.pause)
}
