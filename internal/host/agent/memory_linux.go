package agent

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// NewChunk returns the descriptor of size bytes that a client can map and Share.
// The interface's agent makes them, and charges the user until the last holder lets go.
func NewChunk(ifindex, size int) (chunk int, err error) {
	err = ask(ifindex, func(conn *unixsock.Conn) error {
		defer conn.Close()
		if err := send(conn, ifindex, request{Op: opChunk, Size: size}); err != nil {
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

func (a *Agent) serveChunk(conn *unixsock.Conn, size int) error {
	if !a.allows(conn) {
		return refuse(ErrDenied, "the agent of %s does not serve user %d: see 'xfab up --group'", interfaceName(a.ifindex), conn.Peer.Uid)
	}
	chunk, err := a.newChunk(conn.Peer.Uid, size)
	if err != nil {
		return err
	}
	defer unix.Close(chunk)
	return conn.Send(reply{}, chunk)
}

// newChunk leaves half of the quota to sockets, which matter more.
func (a *Agent) newChunk(uid uint32, size int) (int, error) {
	if trusted(uid) {
		return bpf.NewChunk(size)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	chunks := a.charges.total(uid)
	if size > min(a.cfg.Quota/2-chunks, a.cfg.Quota-chunks-a.socketBytes(uid, -1)) {
		return -1, refuse(ErrDenied, "user %d shares %d MiB with the program on %s, and another %d would pass the quota of %d, of which half may be shared: raise 'xfab up --quota'",
			uid, chunks>>20, a.device.Name, size>>20, a.cfg.Quota>>20)
	}
	chunk, err := bpf.NewChunk(size)
	if err != nil {
		return -1, err
	}
	if err := a.charges.add(chunk, charge{uid, size}); err != nil {
		return -1, errors.Join(fmt.Errorf("keep track of shared memory: %w", err), unix.Close(chunk))
	}
	return chunk, nil
}

// charges are the chunks that count against quotas. A client can keep a chunk past
// its lease, or pass it on. So each is in an epoll set, which it leaves when its last
// descriptor and mapping go, and in which it is ready (with an error) until then.
type charges struct {
	epoll  int // valid once byID is not nil
	byID   map[int32]charge
	lastID int32
}

type charge struct {
	uid  uint32
	size int
}

func (c *charges) add(chunk int, ch charge) (err error) {
	if c.byID == nil {
		if c.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
			return err
		}
		c.byID = map[int32]charge{}
	}
	c.lastID++
	if err = unix.EpollCtl(c.epoll, unix.EPOLL_CTL_ADD, chunk, &unix.EpollEvent{Fd: c.lastID}); err == nil {
		c.byID[c.lastID] = ch
	}
	return err
}

// total forgets the chunks that are gone, and adds up the user's others.
func (c *charges) total(uid uint32) (bytes int) {
	if len(c.byID) == 0 {
		return 0
	}
	events := make([]unix.EpollEvent, len(c.byID))
	if n, err := unix.EpollWait(c.epoll, events, 0); err == nil {
		live := make(map[int32]charge, n)
		for _, e := range events[:n] {
			live[e.Fd] = c.byID[e.Fd]
		}
		c.byID = live
	}
	for _, ch := range c.byID {
		if ch.uid == uid {
			bytes += ch.size
		}
	}
	return bytes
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
	// chunks holds their descriptors by index, which keeps them charged.
	chunks map[int]int
	ended  bool
}

// serveShare takes the socket as proof that the lease is the asker's.
func (a *Agent) serveShare(conn *unixsock.Conn, socket, index, chunk int) error {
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
	if s.chunks == nil {
		s.chunks = map[int]int{}
	}
	s.chunks[index] = kept
	return conn.Send(reply{})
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
