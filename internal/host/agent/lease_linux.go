package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/xsk"
)

// lease is the agent's side of a Lease.
type lease struct {
	conn *unixsock.Conn
	// port is the client's UDP socket. Holding it keeps others from binding the
	// port while its packets are still steered.
	port    int
	binding bpf.Binding
	shape   shape
	rules   rules
	revoked bool
	// shortfall is why a free queue was not granted.
	shortfall error
	// wanted is the most sockets that the client wants and may have, and granted how many it has been sent.
	wanted, granted int
	// queues is how many the interface had then.
	queues int
	// ring is the size of its ring, or zero.
	ring      int
	wantsRing bool
	// renewing is set if the lease ends so that the client claims again.
	renewing bool
	// releasesBefore and ringsBefore are Agent.releases and ringsFreed when the claim came.
	releasesBefore, ringsBefore uint64
	// owner names the lease to the program, which finds its memory by that.
	owner   uint32
	sharing sharing
}

// serveClaim grants a lease and returns when it has ended. It closes port.
func (a *Agent) serveClaim(conn *unixsock.Conn, port int, req request) error {
	if a.cfg.awaitTurn != nil {
		a.cfg.awaitTurn(port)
	}
	l := &lease{conn: conn, port: port, wantsRing: req.Size > 0, sharing: sharing{chunks: map[int]int{}}}
	a.mu.Lock()
	a.lastOwner++
	l.releasesBefore, l.ringsBefore, l.owner = a.releases, a.ringsFreed, a.lastOwner
	a.mu.Unlock()
	err := a.namespace.Do(func() error { return a.grant(l, req) })

	log := a.cfg.Logger.With("pid", conn.Peer.Pid, "uid", conn.Peer.Uid)
	if err == nil {
		log.Info("granted", "addr", l.binding.Addr, "queues", l.granted, "ring_bytes", l.ring)
		if l.shortfall != nil {
			log.Warn("granted fewer queues than are free", "why", l.shortfall)
		}
		a.hold(l)
		log.Info("released", "addr", l.binding.Addr)
	}
	sockets, wake := a.free(l, err)
	_ = unix.Close(port)
	if err == nil {
		conn.Close() // the client need not wait for the sockets' slow close
	}
	// Each close waits for the kernel's readers, and together they wait once.
	var closing sync.WaitGroup
	for _, s := range sockets {
		closing.Go(func() { s.Close() })
	}
	a.unshare(l)
	closing.Wait()
	if err == nil && l.granted == 0 {
		// Its ring has counted against the quota until now, which may have refused its own client.
		a.mu.Lock()
		a.ringsFreed++
		wake, a.wanted = wake || a.wanted, false
		a.mu.Unlock()
	}
	// A client that lost its lease before it could share its table takes that for a refusal.
	if _, shared := l.sharing.chunks[bpf.SessionChunk]; wake || l.revoked && !shared {
		a.wakeWatchers()
	}
	return err
}

func (a *Agent) grant(l *lease, req request) (err error) {
	a.mu.Lock()
	name := a.device.Name
	a.mu.Unlock()
	if uid := l.conn.Peer.Uid; !a.allows(l.conn) {
		if a.gid < 0 && a.xdpGID < 0 {
			return refuse(ErrDenied, "the agent of %s serves only root, not user %d: start it with 'xfab up %s --group GROUP'", name, uid, name)
		}
		return refuse(ErrDenied, "user %d is not in the group %s, which the agent of %s serves: join it (usermod -aG) and log in again", uid, cmp.Or(a.cfg.Group, a.cfg.XDPGroup), name)
	}
	if l.binding, err = provePort(l.port, a.namespace.cookie, a.ifindex); err != nil {
		return err
	}
	why := a.refusesQueues(l.conn)
	if why == nil {
		l.wanted = cmp.Or(max(req.Queues, 0), bpf.MaxQueues)
	}
	device, err := a.register(l)
	if err != nil {
		return err
	}
	for _, i := range a.queueOrder(l, device.Queues) {
		if l.granted == l.wanted {
			break
		}
		// There may be hundreds of queues, so each gets its own time.
		if err := l.conn.SetDeadline(time.Now().Add(exchangeTimeout)); err != nil {
			return err
		}
		before := l.granted
		err := a.grantQueue(l, i)
		if err != nil && l.granted > before {
			return err // the client has a socket that does not work
		}
		why = cmp.Or(err, why)
	}
	if l.granted < l.wanted {
		l.shortfall = why
	} else if l.granted > 0 {
		why = nil
	}
	if l.granted == 0 {
		why = cmp.Or(why, refuse(ErrBusy, "other endpoints hold every queue of %s (it has %d): 'xfab status' names them, and 'ethtool -L' adds queues", name, device.Queues))
		if req.NeedQueue || !l.wantsRing {
			return why
		}
	}
	var ring []int
	if l.granted < device.Queues && l.wantsRing {
		fd, err := a.grantRing(l, req.Size)
		if err == nil {
			ring = []int{fd}
		} else if why = cmp.Or(why, err); l.granted == 0 {
			return err
		}
	}
	a.mu.Lock()
	a.claims++
	a.mu.Unlock()
	g := grant{Mode: a.attachment.mode, Queues: device.Queues, Ring: l.ring, Rules: l.rules}
	if why != nil {
		g.Shortfall = failure(explain(why))
	}
	return l.conn.Send(reply{Grant: &g}, ring...)
}

// register enters the lease, shaped for the interface as it is now.
func (a *Agent) register(l *lease) (Device, error) {
	if err := a.refresh(); err != nil {
		a.refreshSoon() // the other leases may be out of date
		return Device{}, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for other := range a.leases {
		if other.binding.Addr.Port() == l.binding.Addr.Port() && !a.stillProved(other) {
			a.revoke(other)
		}
	}
	l.queues = a.device.Queues
	l.shape = a.shapeFor(l.conn.Peer)
	l.rules = a.rules.forPort(l.binding)
	a.leases[l] = true
	return a.device, nil
}

// hold returns when the client has closed or died, or has lost its port, which a
// socket that was bound to port 0 can give up while it stays open.
func (a *Agent) hold(l *lease) {
	var beat [1]byte
	for l.conn.SetReadDeadline(time.Now().Add(heartbeatInterval)) == nil {
		if _, err := l.conn.Read(beat[:]); !errors.Is(err, os.ErrDeadlineExceeded) || !a.stillProved(l) || a.offersQueue(l) {
			return
		}
		a.pollTCX()
		// A stopped client leaves no room for more. Any other failure shows in the next read.
		_ = l.conn.SetWriteDeadline(time.Now().Add(heartbeatInterval))
		_, _ = l.conn.Write(beat[:])
	}
}

// offersQueue is whether the lease should end, because its client's next claim may get
// more queues: some were added or given back. A queue is offered to one lease at a time,
// and any other that has no ring needs one for a queue that was added.
func (a *Agent) offersQueue(l *lease) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	l.renewing = l.wantsRing && l.ring == 0 && a.device.Queues > l.queues
	// A claim that could not have a free queue is worth repeating only after a change.
	changed := l.shortfall == nil || a.device.Queues > l.queues || l.granted == 0 && a.releases != l.releasesBefore
	if l.granted >= l.wanted || !changed {
		return l.renewing
	}
	for i := range a.queues[:a.device.Queues] {
		if q := &a.queues[i]; q.lease == nil && time.Since(q.freed) > heartbeatInterval {
			q.freed, l.renewing = time.Now(), true
		}
	}
	return l.renewing
}

func (a *Agent) stillProved(l *lease) bool {
	now, err := provePort(l.port, a.namespace.cookie, a.ifindex)
	return err == nil && now == l.binding
}

// revoke stops a lease's packets and wakes its goroutine, which frees it. The caller holds mu.
func (a *Agent) revoke(l *lease) {
	a.unsteer(l)
	l.revoked = true
	l.conn.Close()
}

func (a *Agent) unsteer(l *lease) {
	delete(a.leases, l)
	if l.ring > 0 {
		if err := a.program.UnsteerRing(l.binding, l.owner); err != nil {
			a.end(fmt.Errorf("stop the packets of an ended lease: %w", err))
		}
	}
	for i := range a.queues {
		if a.queues[i].lease != l {
			continue
		}
		if err := a.program.Unsteer(i); err != nil {
			a.end(fmt.Errorf("stop the packets of an ended lease: %w", err)) // detaching is the only other way to stop them
		}
	}
}

// free gives up the queues of a lease that has ended or was refused, and returns
// their sockets for the caller to close. It asks for the watchers to be woken only
// if a refused client may now succeed, or one that keeps failing would wake itself.
func (a *Agent) free(l *lease, refusal error) (sockets []*xsk.Handle, wake bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsteer(l)
	for i := range a.queues {
		if q := &a.queues[i]; q.lease == l {
			if q.socket != nil {
				sockets = append(sockets, q.socket)
			}
			q.lease, q.socket, q.freed = nil, nil, time.Now()
		}
	}
	if refusal != nil {
		a.refusals++
	}
	switch {
	case l.renewing:
	case l.granted > 0 || refusal == nil:
		a.releases++
		wake, a.wanted = a.wanted, false
	case a.releases != l.releasesBefore || a.ringsFreed != l.ringsBefore:
		wake = true // a queue, or some of the quota, became free just too late for it
	default:
		a.wanted = true
	}
	// A claim that a change cut short is worth repeating too.
	return sockets, wake || l.revoked && refusal != nil
}
