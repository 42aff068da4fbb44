package netio

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/mono"
)

// lease is what the kernel has shown of a route's flow.
type lease struct {
	// until is when the lease ends, or zero while there is none.
	until mono.Time

	// The latest keepalive was sent at sentAt and ends in tail. refusal is the kernel's error for it.
	sentAt  mono.Time
	tail    uint64
	size    int
	refusal unix.Errno
	// answered is whether an answer has come since.
	answered bool

	// The keepalives sent from sameSince to copiedAt left by egress, from sentFrom, with
	// the headers of template. While copiedAt is zero, egress is a guess.
	sameSince, copiedAt mono.Time
	egress              int
	sentFrom            netip.AddrPort
	template            template

	// The latest answer came by ingress, to the address local.
	ingress int
	local   netip.Addr

	// altered is Wrapped or Translated if the latest copy was. unmatched is NoCopy
	// or Translated if the latest answer had no copy, or went to another address than its source.
	altered, unmatched Reason
}

// tailOf tells keepalives apart, whatever headers the kernel has put before them.
func tailOf(b []byte) uint64 {
	var tail [8]byte
	copy(tail[:], b[max(len(b)-len(tail), 0):])
	return native.Uint64(tail[:])
}

func (r *route) Keepalive(now mono.Time, data []byte) {
	p := r.port
	if len(data) > MaxKeepalive || !r.open.Linked() {
		p.drops[dropTooLong]++
		return
	}
	if d := (*p.claims)[r.egress].device; d != nil && d.sendErr != nil {
		p.flush(d) // to see whether it has recovered
	}
	errno := p.socket.sendCopied(&r.target, data, r.answered)
	if errno != 0 && sendDrop(errno) != dropQueueFull && errno != unix.EPERM && r.resend(data) {
		errno = 0
	}
	r.answered = false
	switch errno {
	case unix.EAGAIN, unix.ENOBUFS, unix.ENOMEM, unix.EMSGSIZE:
		return // lost like any packet
	case 0:
		r.stopAwaiting()
		r.sentAt, r.tail, r.size = now, tailOf(data), len(data)
		p.awaiting[r.tail] = r
	default:
		r.until = 0
	}
	if errno != r.refusal {
		r.refusal = errno
		r.resolve()
	}
}

// resend tries a refused keepalive without a source address that is gone, since a peer
// knows its session from any other, and with a zone's interface found anew.
func (r *route) resend(data []byte) (sent bool) {
	source := r.source
	if _, ours := r.port.host.addresses[source]; !ours {
		source = netip.Addr{}
	}
	t, err := r.port.targetOf(r.remote, source)
	if t.noGSO = r.target.noGSO; err != nil || t == r.target || r.port.socket.sendCopied(&t, data, false) != 0 {
		return false
	}
	r.source, r.target = source, t
	return true
}

func (r *route) stopAwaiting() {
	if r.port.awaiting[r.tail] == r {
		delete(r.port.awaiting, r.tail)
	}
}

// copied takes a frame as it entered a device's queue. Stacked devices give one
// for each layer. The first is for the device that the route chose, and the rest are ignored.
func (p *port) copied(frame []byte, ifindex int) {
	r := p.awaiting[tailOf(frame)]
	if r == nil || ifindex == 0 {
		return
	}
	r.stopAwaiting()
	t, from, to, plain := newTemplate(frame, r.size)
	altered := NoObstacle
	switch {
	case !plain:
		altered = Wrapped
	case from.Port() != p.socket.bound.Port() || to.Port() != r.remote.Port() || to.Addr() != r.remote.Addr().WithZone(""):
		altered = Translated
	}
	changed := ifindex != r.egress || from != r.sentFrom || t.nextHop() != r.template.nextHop() || altered != r.altered
	first := r.copiedAt == 0
	r.copiedAt, r.egress, r.sentFrom, r.template, r.altered = r.sentAt, ifindex, from, t, altered
	if changed || first {
		// The new way is not proved until this keepalive is answered.
		r.until, r.sameSince, r.unmatched = 0, r.sentAt, NoObstacle
		r.resolve()
	}
}

func (r *route) Renew(sent mono.Time, term time.Duration, answer *Arrival) {
	if answer.XDP || answer.Remote != r.remote || sent < r.sameSince || r.refusal != 0 || !r.open.Linked() {
		return
	}
	p := r.port
	r.answered, r.ingress, r.local = true, answer.Ifindex, answer.Local
	if sent == r.sentAt {
		r.stopAwaiting()
	}
	switch until := sent.Add(min(term, LeaseTerm)); {
	case r.copiedAt < sent:
		if r.unmatched = NoCopy; r.copiedAt == 0 {
			r.egress = r.ingress
		}
	case r.sentFrom.Addr() != r.local:
		r.unmatched, r.until = Translated, 0
	case until > p.now:
		r.unmatched, r.until = NoObstacle, max(r.until, until)
		p.nextExpiry = min(p.nextExpiry, r.until)
	}
	r.resolve()
}

func (p *port) Expire(now mono.Time) {
	if p.now = now; now >= p.nextExpiry {
		p.expire()
	}
}

// expire also ends the leases that have only moments left, so that it seldom runs.
func (p *port) expire() {
	const early = LeaseTerm / 50
	p.nextExpiry = mono.Never
	for r := range p.routes.All {
		switch {
		case r.until == 0:
		case r.until > p.now.Add(early):
			p.nextExpiry = min(p.nextExpiry, r.until)
		default:
			r.until = 0
			r.resolve()
		}
	}
}
