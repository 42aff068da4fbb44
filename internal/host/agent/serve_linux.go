package agent

import (
	"os"
	"time"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// handle serves one connection.
func (a *Agent) handle(conn *unixsock.Conn) {
	if conn.SetDeadline(time.Now().Add(exchangeTimeout)) != nil {
		return
	}
	req, fds, err := a.readRequest(conn)
	if err != nil {
		_ = conn.Send(failure(err)) // the client may be gone
		return
	}
	switch known := req.Version == protocolVersion; {
	case known && req.Op == opClaim && len(fds) == 1:
		err = a.serveClaim(conn, fds[0], req)
	case known && (req.Op == opChunk || req.Op == opTable) && len(fds) == 0:
		err = a.serveChunk(conn, req)
	case known && req.Op == opShare && len(fds) == 2:
		err = a.serveShare(fds[0], req.Index, fds[1])
		// The client may close its socket as soon as it hears, and expects the port to be free.
		if unixsock.CloseAll(fds); err == nil {
			err = conn.Send(reply{})
		}
	default:
		unixsock.CloseAll(fds)
		err = a.serveCommand(conn, req)
	}
	if err != nil {
		_ = conn.Send(failure(explain(err))) // the client may be gone
	}
}

// readRequest answers hellos on the way.
func (a *Agent) readRequest(conn *unixsock.Conn) (req request, fds []int, err error) {
	ours := false
	for range 3 { // a client may need one hello for the proof, and sends another before a claim
		if fds, err = conn.Receive(&req); err != nil || req.Op != opHello {
			break
		}
		if len(fds) == 1 {
			_ = conn.Vouch(fds[0]) // the client sees whether it worked
		}
		unixsock.CloseAll(fds)
		fds, ours = nil, req.Version == protocolVersion
		if err = conn.Send(reply{Version: protocolVersion}); err != nil {
			break
		}
	}
	if ours && hungUp(err) {
		a.wakeWatchers() // the client gave up on us, as when we were stopped
	}
	return req, fds, err
}

// serveCommand takes requests of any version, so that a new xfab can end an old agent.
func (a *Agent) serveCommand(conn *unixsock.Conn, req request) error {
	s := a.statusFor(conn)
	switch {
	case req.Op == opStatus:
		return conn.Send(reply{Version: protocolVersion, Status: &s})
	case req.Op != opDown && req.Op != opHandOver && req.Version != protocolVersion:
		return versionMismatch(s.Interface, protocolVersion, req.Version)
	case req.Op != opDown && req.Op != opHandOver:
		return refuse(ErrUnsupported, "the agent of %s does not understand this request", s.Interface)
	case !trusted(conn.Peer.Uid):
		return refuse(ErrDenied, "only root may end the agent of %s: use sudo", s.Interface)
	case req.Op == opDown && a.cfg.embedded:
		return refuse(ErrBusy, "process %d attached to %s by itself, with the back end xdp, and detaches when its endpoint closes: stop that process", s.PID, s.Interface)
	case req.Op == opHandOver && !a.cfg.embedded:
		return &RunningError{s}
	}
	err := conn.Send(reply{Status: &s})
	a.end(nil)
	<-a.detached
	return err
}

func (a *Agent) allows(conn *unixsock.Conn) bool {
	return a.allowsXDP(conn) || a.gid >= 0 && conn.PeerInGroup(uint32(a.gid))
}

func (a *Agent) allowsXDP(conn *unixsock.Conn) bool {
	return trusted(conn.Peer.Uid) || a.xdpGID >= 0 && conn.PeerInGroup(uint32(a.xdpGID))
}

// refusesQueues says why the client may have no AF_XDP socket, if so.
func (a *Agent) refusesQueues(conn *unixsock.Conn) error {
	switch {
	case a.attachment.mode == TC:
		return refuse(ErrUnsupported, "the agent of %s is in tc mode (%s), which has no AF_XDP", interfaceName(a.ifindex), a.attachment.why)
	case !a.allowsXDP(conn):
		return refuse(ErrDenied, "AF_XDP can send any frame, so on %s it is only for root and 'xfab up --xdp-group', and not for user %d", interfaceName(a.ifindex), conn.Peer.Uid)
	}
	return nil
}

// statusFor hides the queues and rings of other users from all but root.
func (a *Agent) statusFor(conn *unixsock.Conn) Status {
	s := a.Status()
	s.Allowed, s.AllowedXDP = a.allows(conn), a.refusesQueues(conn) == nil
	for i, o := range s.Rings {
		if !trusted(conn.Peer.Uid) && o.UID != int(conn.Peer.Uid) {
			s.Rings[i] = RingOwner{Hidden: true}
		}
	}
	for i, o := range s.Owners {
		if !trusted(conn.Peer.Uid) && o.UID != int(conn.Peer.Uid) {
			s.Owners[i] = Owner{Queue: o.Queue, Hidden: true}
		}
	}
	return s
}

// Status describes the agent as root sees it.
func (a *Agent) Status() Status {
	packets, _ := a.program.Counters() // zeros, once the agent has ended
	a.mu.Lock()
	defer a.mu.Unlock()
	s := Status{
		Interface: a.device.Name, Ifindex: a.ifindex, Driver: a.device.Driver, MTU: a.device.MTU,
		PID: os.Getpid(), Embedded: a.cfg.embedded,
		Mode: a.attachment.mode, Why: a.attachment.why, Cost: a.attachment.cost,
		Group: a.cfg.Group, XDPGroup: a.cfg.XDPGroup, Allowed: true, AllowedXDP: a.attachment.mode != TC, Quota: a.cfg.Quota, Metrics: a.cfg.Metrics,
		Queues: a.device.Queues, Owners: []Owner{}, Rings: a.rings(), Sockets: a.sockets(),
		Packets: packets, Claims: a.claims, Refusals: a.refusals,
	}
	for i := range a.queues {
		q := &a.queues[i]
		if q.socket == nil {
			continue
		}
		stats, _ := q.socket.Stats() // zeros, once the device has gone
		s.Owners = append(s.Owners, Owner{
			Queue: i, PID: int(q.lease.conn.Peer.Pid), UID: int(q.uid), Addr: q.lease.binding.Addr.String(),
			ZeroCopy: q.socket.ZeroCopy(), Locked: q.locked, Dropped: stats.RxDropped + stats.RxRingFull,
			CopyWhy: q.lease.shape.whyCopies(q.socket),
		})
	}
	return s
}
