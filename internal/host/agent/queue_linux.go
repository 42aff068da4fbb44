package agent

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/xsk"
)

const (
	// releaseTime is how long the kernel may take to free a queue or a program.
	releaseTime = 3 * time.Second
	retryPause  = 2 * time.Millisecond
	// maxAbandoned bounds the unbound sockets that one user can collect.
	maxAbandoned = 32
)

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

// TrySocket does what a grant on the device needs of this process, short of taking a queue.
func TrySocket(d Device) error {
	h, err := create(copyConfig(d), time.Now().Add(releaseTime))
	if err != nil {
		kind := ErrUnsupported
		if errors.Is(err, unix.ENOBUFS) || errors.Is(err, unix.EPERM) {
			kind = ErrDenied
		}
		return refuse(kind, "no AF_XDP socket can be made for %s: %v", d.Name, err)
	}
	return h.Close()
}

// create waits out the kernel's deferred release of locked memory, if that can help.
func create(c xsk.Config, busyUntil time.Time) (*xsk.Handle, error) {
	for {
		h, err := xsk.Create(c)
		if !errors.Is(err, unix.ENOBUFS) || Memlock() < c.MemorySize() || time.Now().After(busyUntil) {
			return h, err
		}
		time.Sleep(retryPause)
	}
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
	cfg := l.shape.Config
	cfg.Queue = i
	granted := l.granted
	var memoryBusyUntil time.Time // one socket is worth a wait, and further ones are not
	if granted == 0 {
		memoryBusyUntil = before.freed.Add(releaseTime)
	}
	h, err := create(cfg, memoryBusyUntil)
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
	if a.cfg.mapFirst && l.shape.bindFirst {
		return before, refuse(ErrDenied, "before Linux 6.4 a socket of %s (%s) would let its holder read a whole queue's traffic, so it is only for root with CAP_NET_RAW: install a newer kernel, or go on with kernel UDP",
			a.device.Name, a.device.Driver)
	}
	if !trusted(uid) {
		used := a.socketBytes(uid, i) + a.charges.total(uid).all
		if l.wantsRing && l.granted+1 < a.device.Queues {
			used += bpf.MinRing // for the queues that it does not get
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

// socketBytes is what the user is charged for all queues but one. The caller holds mu.
func (a *Agent) socketBytes(uid uint32, but int) (bytes int) {
	for i, q := range a.queues[:a.device.Queues] {
		if i != but && q.uid == uid {
			bytes += q.locked
		}
	}
	return bytes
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
	return a.program.Steer(h.Config.Queue, h.Socket, l.binding, steerableFrame(h.Config), l.owner)
}
