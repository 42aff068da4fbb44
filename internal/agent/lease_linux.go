package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/unixsock"
	"github.com/xfab-io/xfab/xsk"
)

const (
	// releaseTime is how long the kernel may take to free a queue or a program.
	releaseTime = 3 * time.Second
	retryPause  = 2 * time.Millisecond
	// proofInterval is how often a port is proved again. A socket that was bound to
	// port 0 can give its port up while it stays open.
	proofInterval = time.Second
	// maxAbandoned bounds the unbound sockets that one user can collect.
	maxAbandoned = 32
	// frameOverhead is an Ethernet header.
	frameOverhead = 14
)

// lease is the agent's side of a Lease.
type lease struct {
	conn *unixsock.Conn
	// port is the client's UDP socket. Holding it keeps others from binding the
	// port while its packets are still steered.
	port    int
	binding bpf.Binding
	shape   xsk.Config
	granted int // sockets that the client has been sent
}

// queue is one receive queue of the interface.
type queue struct {
	lease  *lease      // nil while it is free
	socket *xsk.Handle // nil until it is steered
	// uid is charged with locked bytes. A client can keep its socket past its
	// lease, so the charge stands until the queue has been bound again.
	uid    uint32
	locked int
	freed  time.Time
}

// serveClaim grants a lease and returns when it has ended. It closes port.
func (a *Agent) serveClaim(conn *unixsock.Conn, port, most int) error {
	l := &lease{conn: conn, port: port}
	err := a.namespace.do(func() error { return a.grant(l, most) })
	log := a.cfg.Logger.With("pid", conn.Peer.Pid, "uid", conn.Peer.Uid)
	a.mu.Lock()
	if err == nil {
		a.claims++
	} else {
		a.refusals++
	}
	a.mu.Unlock()

	if err == nil {
		log.Info("granted", "addr", l.binding.Addr, "queues", l.granted)
		a.hold(l)
		log.Info("released", "addr", l.binding.Addr)
	} else {
		log.Debug("refused", "reason", err)
	}
	sockets := a.free(l)
	_ = unix.Close(port)
	if err == nil {
		conn.Close() // the client need not wait for the sockets' slow close
	}
	for _, s := range sockets {
		s.Close()
	}
	if err == nil {
		a.wakeWatchers()
	}
	return err
}

func (a *Agent) grant(l *lease, most int) (err error) {
	a.mu.Lock()
	name := a.device.Name
	a.mu.Unlock()
	if uid := l.conn.Peer.Uid; !a.allows(l.conn) {
		if a.gid < 0 {
			return refuse(ErrDenied, "the agent of %s serves only root, not user %d: start it with 'xfab up %s --group GROUP'", name, uid, name)
		}
		return refuse(ErrDenied, "user %d is not in the group %s, which the agent of %s serves: join it (usermod -aG) and log in again", uid, a.cfg.Group, name)
	}
	if l.binding, err = provePort(l.port, a.namespace.cookie, a.ifindex); err != nil {
		return err
	}
	device, err := a.register(l)
	if err != nil {
		return err
	}
	var why error
	for _, i := range a.queueOrder(l, device.Queues) {
		if most > 0 && l.granted == most {
			break
		}
		before := l.granted
		err := a.grantQueue(l, i)
		if err != nil && l.granted > before {
			return err // the client has a socket that does not work
		}
		why = cmp.Or(err, why)
	}
	if l.granted == 0 {
		return cmp.Or(why, refuse(ErrBusy, "other endpoints hold every queue of %s (it has %d): 'xfab status' names them, and 'ethtool -L' adds queues", name, device.Queues))
	}
	// The client can see for itself which queues it has.
	return l.conn.Send(reply{Status: &Status{Mode: a.attachment.mode, Queues: device.Queues}})
}

// register enters the lease, shaped for the interface as it is now.
func (a *Agent) register(l *lease) (Device, error) {
	if err := a.refresh(); err != nil {
		return Device{}, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for other := range a.leases {
		if other.binding.Addr.Port() == l.binding.Addr.Port() && !a.stillProved(other) {
			a.revoke(other)
		}
	}
	l.shape = shapeFor(a.device)
	a.leases[l] = true
	return a.device, nil
}

// shapeFor picks the smallest buffers that carry the device's frames.
func shapeFor(d Device) xsk.Config {
	c := xsk.Config{Ifindex: d.Index, BufferSize: 2048}
	if d.MTU+frameOverhead > c.MaxFrame() {
		c.BufferSize = 4096
	}
	c.MultiBuffer = d.MTU+frameOverhead > longestLinearFrame && KernelAtLeast(6, 6)
	return c
}

// longestLinearFrame is what every driver keeps in one buffer. A socket that is
// not multi-buffer may get only the start of a longer frame.
const longestLinearFrame = 3072

func steerableFrame(c xsk.Config) int {
	if c.MultiBuffer {
		return c.MaxFrame()
	}
	return min(c.MaxFrame(), longestLinearFrame)
}

// queueOrder puts first the queues that the user is still charged for, since binding one clears that.
func (a *Agent) queueOrder(l *lease, count int) []int {
	a.mu.Lock()
	defer a.mu.Unlock()
	var charged, others []int
	for i, q := range a.queues[:count] {
		if q.locked > 0 && q.uid == l.conn.Peer.Uid && !trusted(q.uid) {
			charged = append(charged, i)
		} else {
			others = append(others, i)
		}
	}
	return append(charged, others...)
}

// grantQueue gives the client queue i, and does nothing if that is in a lease.
func (a *Agent) grantQueue(l *lease, i int) error {
	before, err := a.reserve(l, i)
	if err != nil || before.lease != nil {
		return err
	}
	shape := l.shape
	shape.Queue = i
	granted := l.granted
	h, err := xsk.Create(shape)
	if err == nil {
		if err = a.bindAndSend(l, h, before.freed.Add(releaseTime)); err == nil {
			return a.steer(l, h)
		}
		h.Close()
	}
	if l.granted == granted {
		a.mu.Lock()
		a.queues[i] = before
		a.mu.Unlock()
	}
	if errors.Is(err, unix.EBUSY) {
		return refuse(ErrBusy, "queue %d of %s is bound by an AF_XDP socket that is in no lease: 'ss --xdp -p' names its process", i, interfaceName(a.ifindex))
	}
	return err
}

// reserve takes queue i and charges the user for it, unless it is in a lease.
// It returns the queue as it was.
func (a *Agent) reserve(l *lease, i int) (queue, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	before, uid, size := a.queues[i], l.conn.Peer.Uid, l.shape.MemorySize()
	if before.lease != nil {
		return before, nil
	}
	if !trusted(uid) {
		used := 0
		for j, q := range a.queues[:a.device.Queues] {
			if j != i && q.uid == uid {
				used += q.locked
			}
		}
		if used+size > a.cfg.Quota {
			return before, refuse(ErrDenied, "user %d has locked %d MiB on %s, and another %d would pass the quota of %d: close an endpoint, or raise 'xfab up --quota'",
				uid, used>>20, a.device.Name, size>>20, a.cfg.Quota>>20)
		}
		if a.abandoned[uid] >= maxAbandoned {
			return before, refuse(ErrDenied, "user %d has broken off %d claims halfway: restart the agent of %s", uid, maxAbandoned, a.device.Name)
		}
	}
	a.queues[i] = queue{lease: l, uid: uid, locked: size}
	return before, nil
}

// bindAndSend binds first where the kernel allows, because the client could bind elsewhere.
func (a *Agent) bindAndSend(l *lease, h *xsk.Handle, busyUntil time.Time) error {
	send := func() error {
		l.granted++
		return l.conn.Send(reply{Socket: &h.Config, MapFirst: a.cfg.mapFirst}, h.Socket, h.Memory)
	}
	if !a.cfg.mapFirst {
		if err := bind(h, busyUntil); err != nil {
			return err
		}
		return send()
	}
	// A socket cannot be taken back, so first see with a small one that the queue is free.
	if err := probe(h.Config, busyUntil); err != nil {
		return err
	}
	err := send()
	if err == nil {
		err = l.conn.ReceivePlain(new(request))
	}
	if err == nil {
		err = bind(h, time.Now().Add(releaseTime))
	}
	if err != nil {
		a.mu.Lock()
		a.abandoned[l.conn.Peer.Uid]++
		a.mu.Unlock()
	}
	return err
}

func probe(c xsk.Config, busyUntil time.Time) error {
	h, err := xsk.Create(xsk.Config{Ifindex: c.Ifindex, Queue: c.Queue, RxBuffers: 64, TxBuffers: 64, Copy: true})
	if err != nil {
		return err
	}
	defer h.Close()
	return bind(h, busyUntil)
}

// bind waits out the kernel's deferred release of the queue's last socket.
func bind(h *xsk.Handle, busyUntil time.Time) error {
	for {
		err := h.Bind()
		if !errors.Is(err, unix.EBUSY) || time.Now().After(busyUntil) {
			return err
		}
		time.Sleep(retryPause)
	}
}

func (a *Agent) steer(l *lease, h *xsk.Handle) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.queues[h.Config.Queue].socket = h
	if !a.leases[l] {
		return fmt.Errorf("%s changed during the claim: try again", a.device.Name)
	}
	return a.program.Steer(h.Config.Queue, h.Socket, l.binding, steerableFrame(h.Config))
}

// hold returns when the client has closed or died, or has lost its port.
func (a *Agent) hold(l *lease) {
	for l.conn.SetReadDeadline(time.Now().Add(proofInterval)) == nil {
		if _, err := l.conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) || !a.stillProved(l) {
			return
		}
	}
}

func (a *Agent) stillProved(l *lease) bool {
	now, err := provePort(l.port, a.namespace.cookie, a.ifindex)
	return err == nil && now == l.binding
}

// revoke stops a lease's packets and wakes its goroutine, which frees it. The caller holds mu.
func (a *Agent) revoke(l *lease) {
	a.unsteer(l)
	l.conn.Close()
}

func (a *Agent) unsteer(l *lease) {
	delete(a.leases, l)
	for i := range a.queues {
		if a.queues[i].lease != l {
			continue
		}
		if err := a.program.Unsteer(i); err != nil {
			a.end(err) // detaching is the only other way to stop them
		}
	}
}

// free gives up a lease's queues and returns their sockets, for the caller to close.
func (a *Agent) free(l *lease) []*xsk.Handle {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsteer(l)
	var sockets []*xsk.Handle
	for i := range a.queues {
		if q := &a.queues[i]; q.lease == l {
			if q.socket != nil {
				sockets = append(sockets, q.socket)
			}
			q.lease, q.socket, q.freed = nil, nil, time.Now()
		}
	}
	return sockets
}
