package tcp

import (
	"time"

	"golang.org/x/sys/unix"
)

// A host may protect the session's UDP alone, by an IPsec policy or a route into a tunnel, and bulk
// must not then leave in clear. Only a privileged process may list policies. But wrapping takes room,
// so the kernel gives UDP to the peer a smaller MTU than it gives the subflow.

// policyTerm is how long the answer holds.
const policyTerm = 100 * time.Millisecond

// mayCarry retires the subflow if it would bypass such protection.
func (f *subflow) mayCarry() bool {
	t := f.t
	if t.cfg.Secret != nil || t.now.Sub(f.checkedAt) < policyTerm {
		return true
	}
	why := reason{kind: unprotected}
	if f.checkedAt != 0 {
		why.kind = unknownSubflow // It may only have an old route's MTU, so the next subflow decides.
	}
	f.checkedAt = t.now
	session := f.bulk.conn.Info()
	peer, _ := unix.Getpeername(f.fd) // fails only if the connection has
	if session.Send == "tcp" || addrPort(peer).Addr() != session.Remote.Addr().WithZone("") {
		return true // UDP plays no part, or the user has named this rail.
	}
	family, level, option := unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_MTU
	if session.Remote.Addr().Is4() {
		family, level, option = unix.AF_INET, unix.SOL_IP, unix.IP_MTU
	}
	udpMTU := 0
	_ = t.inNamespace(func() error { // If nothing is learnt, UDP has no route to be wrapped on.
		fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		if err = unix.Connect(fd, sockaddr(session.Remote)); err == nil {
			udpMTU, err = unix.GetsockoptInt(fd, level, option)
		}
		return err
	})
	if tcpMTU, err := unix.GetsockoptInt(f.fd, level, option); err == nil && 0 < udpMTU && udpMTU < tcpMTU {
		f.retire(why)
	}
	return !f.closed
}
