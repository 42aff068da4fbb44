package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// NewChunk returns the descriptor of size bytes that a client can map and Share.
// The interface's agent makes them, and charges the user until the last holder lets go.
func NewChunk(ifindex, size int) (chunk int, err error) {
	return askMemory(ifindex, request{Op: opChunk, Size: size})
}

// NewTable is NewChunk for a session table, which also those without AF_XDP need.
func NewTable(ifindex int) (chunk int, err error) { return askMemory(ifindex, request{Op: opTable}) }

func askMemory(ifindex int, req request) (chunk int, err error) {
	err = ask(ifindex, func(conn *unixsock.Conn) error {
		defer conn.Close()
		if err := send(conn, ifindex, req); err != nil {
			return err
		}
		_, fds, err := await(conn, exchangeTimeout)
		if err != nil || len(fds) != 1 {
			unixsock.CloseAll(fds)
			return cmp.Or(err, errSenseless)
		}
		chunk = fds[0]
		return nil
	})
	return chunk, err
}

// Share lets the interface's program answer from a chunk, which any agent may
// have made, for as long as the UDP socket's present Lease lasts.
func Share(ifindex, socket, index, chunk int) error {
	return ask(ifindex, func(conn *unixsock.Conn) error {
		defer conn.Close()
		if err := send(conn, ifindex, request{Op: opShare, Index: index}, socket, chunk); err != nil {
			return err
		}
		_, err := awaitPlain(conn, exchangeTimeout)
		return err
	})
}

func (a *Agent) serveChunk(conn *unixsock.Conn, req request) error {
	if !a.allows(conn) {
		return refuse(ErrDenied, "the agent of %s does not serve user %d: see 'xfab up --group'", interfaceName(a.ifindex), conn.Peer.Uid)
	}
	c := charge{conn.Peer.Uid, bpf.SessionTableSize, false}
	if req.Op == opChunk {
		// The program answers only for holders of queues.
		if err := a.refusesQueues(conn); err != nil {
			return err
		}
		c.size, c.regions = req.Size, true
	}
	chunk, err := a.lockMemory(c, bpf.NewChunk)
	if err != nil {
		return err
	}
	defer unix.Close(chunk)
	return conn.Send(reply{}, chunk)
}

// maxQuotas bounds all users together, since a container may have thousands of user ids.
const maxQuotas = 16

// lockMemory makes a chunk or a ring within the user's quota. Regions get half of
// that, since the rest matters more.
func (a *Agent) lockMemory(c charge, create func(size int) (int, error)) (int, error) {
	if trusted(c.uid) {
		return create(c.size)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	used := a.charges.total(c.uid)
	if used.all += a.socketBytes(c.uid, -1); c.size > a.cfg.Quota-used.all || c.regions && c.size > a.cfg.Quota/2-used.regions {
		return -1, refuse(ErrDenied, "user %d has locked %d KiB on %s, and another %d would pass the quota of %d, of which half may be regions: close an endpoint, or raise 'xfab up --quota'",
			c.uid, used.all>>10, a.device.Name, c.size>>10, a.cfg.Quota>>10)
	}
	if (used.byAllUsers+c.size)/maxQuotas > a.cfg.Quota {
		return -1, refuse(ErrDenied, "all users together have locked %d KiB on %s, and may have %d quotas: close an endpoint, or raise 'xfab up --quota'",
			used.byAllUsers>>10, a.device.Name, maxQuotas)
	}
	fd, err := create(c.size)
	if err != nil {
		return -1, err
	}
	if err := a.charges.add(fd, c); err != nil {
		return -1, errors.Join(fmt.Errorf("keep track of shared memory: %w", err), unix.Close(fd))
	}
	return fd, nil
}

// charges are the chunks and rings that count against quotas. A client can keep one past
// its lease, or pass it on. So each is in an epoll set, which it leaves when its last
// descriptor and mapping go.
type charges struct {
	epoll  int // valid once byID is not nil
	byID   map[int32]charge
	lastID int32
}

type charge struct {
	uid  uint32
	size int
	// regions is whether it is memory for Alloc.
	regions bool
}

type usage struct{ all, regions, byAllUsers int }

func (c *charges) add(chunk int, ch charge) (err error) {
	if c.byID == nil {
		if c.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
			return err
		}
		c.byID = map[int32]charge{}
	}
	c.lastID++
	if err = unix.EpollCtl(c.epoll, unix.EPOLL_CTL_ADD, chunk, &unix.EpollEvent{Fd: c.lastID, Pad: c.lastID}); err == nil {
		c.byID[c.lastID] = ch
	}
	return err
}

// total forgets what is gone, and adds up the rest of the user's.
func (c *charges) total(uid uint32) (u usage) {
	if len(c.byID) == 0 {
		return u
	}
	if info, err := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(c.epoll)); err == nil {
		live := map[int32]charge{}
		for line := range strings.Lines(string(info)) {
			var fd, events, data uint64
			if _, err := fmt.Sscanf(line, "tfd: %d events: %x data: %x", &fd, &events, &data); err == nil {
				live[int32(data)] = c.byID[int32(data)]
			}
		}
		c.byID = live
	}
	for _, ch := range c.byID {
		if u.byAllUsers += ch.size; ch.uid != uid {
			continue
		}
		if u.all += ch.size; ch.regions {
			u.regions += ch.size
		}
	}
	return u
}

func (c *charges) close() {
	if c.byID != nil {
		_ = unix.Close(c.epoll)
		c.byID = nil
	}
}

// sharing is a lease's chunks. Changing them is slow, so it has its own lock.
type sharing struct {
	mu sync.Mutex
	// chunks holds their descriptors by index, and the ring's under ringIndex, which keeps them charged.
	chunks map[int]int
	ended  bool
}

// serveShare takes the socket as proof that the lease is the asker's.
func (a *Agent) serveShare(socket, index, chunk int) error {
	l := a.leaseOf(socket)
	if l == nil {
		return refuse(ErrDenied, "that socket has no lease on %s", interfaceName(a.ifindex))
	}
	s := &l.sharing
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, taken := s.chunks[index]; taken || s.ended {
		return refuse(ErrBusy, "the lease has ended, or has a chunk %d already", index)
	}
	kept, err := unix.FcntlInt(uintptr(chunk), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if err := a.program.Share(l.owner, index, kept); err != nil {
		return errors.Join(err, unix.Close(kept))
	}
	s.chunks[index] = kept
	return nil
}

func (a *Agent) leaseOf(socket int) *lease {
	var asked, held unix.Stat_t
	if unix.Fstat(socket, &asked) != nil {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for l := range a.leases {
		if unix.Fstat(l.port, &held) == nil && held.Dev == asked.Dev && held.Ino == asked.Ino {
			return l
		}
	}
	return nil
}

// unshare lets go of the chunks of a lease that is steered no more.
func (a *Agent) unshare(l *lease) {
	s := &l.sharing
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended = true; len(s.chunks) == 0 {
		return
	}
	if err := a.program.Unshare(l.owner); err != nil {
		a.cfg.Logger.Warn("an ended lease's memory stays locked", "error", err)
	}
	for _, chunk := range s.chunks {
		_ = unix.Close(chunk)
	}
}
