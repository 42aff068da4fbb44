package agent

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/xfab-io/xfab/bpf"
)

// maxSelectors bounds the IPsec selectors of one lease, which travel in one message.
const maxSelectors = 512

// rules are what the kernel does to packets one by one, and bypass would skip.
type rules struct {
	// Policies are the IPsec policies that protect or block, sorted.
	Policies []selector `json:",omitempty"`
	// AllPolicies, if not empty, is why every flow counts as covered by one.
	AllPolicies string `json:",omitempty"`
	TC          trafficControl
}

// forPort keeps what may apply to a socket's flows, so that nothing else revokes its lease.
func (r rules) forPort(b bpf.Binding) rules {
	var kept []selector
	for _, s := range r.Policies {
		if s.mayCover(b) {
			kept = append(kept, s)
		}
	}
	if r.Policies = kept; len(kept) > maxSelectors {
		r.Policies = nil
		r.AllPolicies = cmp.Or(r.AllPolicies, fmt.Sprintf("over %d IPsec policies may cover port %d, and AF_XDP would skip them: narrow their selectors, or listen at an address that they leave out", maxSelectors, b.Addr.Port()))
	}
	return r
}

func (r rules) equal(other rules) bool {
	return r.AllPolicies == other.AllPolicies && r.TC == other.TC && slices.Equal(r.Policies, other.Policies)
}

// Forbids says why the flow's packets may not be sent, or received, past the
// kernel: ErrIPsec or ErrTrafficControl. What the XDP program answers counts as
// sent. The result holds until the Lease is Gone, which any change to it brings about.
func (l *Lease) Forbids(local, remote netip.AddrPort) (send, receive error) {
	r := &l.rules
	if r.AllPolicies != "" {
		err := refuse(ErrIPsec, "%s", r.AllPolicies)
		return err, err
	}
	for _, s := range r.Policies {
		if s.covers(local, remote) {
			err := refuse(ErrIPsec, "an IPsec policy between %s and %s may cover this flow, and AF_XDP would skip it: 'ip xfrm policy' lists them", s.Local, s.Remote)
			return err, err
		}
	}
	if why := cmp.Or(r.TC.Egress, r.TC.Ingress); why != "" {
		send = refuse(ErrTrafficControl, "%s", why)
	}
	if r.TC.Ingress != "" {
		receive = refuse(ErrTrafficControl, "%s; an agent in tc mode runs behind it", r.TC.Ingress)
	}
	return send, receive
}

// Filtered is whether other tc programs or filters see a packet first. One that
// accepts it for good sends it to the kernel's socket, past the ring.
func (l *Lease) Filtered() bool { return l.rules.TC.Shared }
