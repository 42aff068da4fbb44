package shm

import (
	"cmp"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// A system call costs as much as several messages. So the sockets, of the network and of
	// idle neighbours, are looked at this seldom while the rings have traffic, and in a lull.
	lookWhileBusy, lookInLull = 50 * time.Microsecond, 4 * time.Microsecond
	// idleAfter is how long a ring is polled, or the network in every Poll, after its last traffic.
	idleAfter = time.Millisecond
	// maxTurns bounds the timers and the sockets that one Poll serves.
	maxTurns = 64
)

// network is the transport that makes the connections. They are Movable.
type network interface {
	transport.Transport
	transport.Registrar
	transport.Allocator
}

// ticker has a timer. tick sets it anew or stops it.
type ticker interface{ tick(now mono.Time) }

// Transport is the network's transport and the neighbours that have left it.
type Transport struct {
	network network
	cfg     transport.Config
	here    locality
	// quiet is set for a back end that never meant to use shared memory.
	quiet     bool
	directory string

	// polled holds the neighbours whose rings are polled. The others write to their socket.
	polled container.List[conn]
	// unflushed holds those with something to publish or announce.
	unflushed []*conn
	timers    container.Timers[ticker]
	// awake is set while some polled neighbour would not wake a sleeper.
	awake bool
	// The rings last had work at busyAt and the network at networkAt. lookedAt dates the last look at the sockets.
	busyAt, networkAt, lookedAt mono.Time

	moves container.List[move]
	// conns holds the neighbours by socket. neighbours also counts those that are moving.
	conns                     map[int32]*conn
	neighbours, maxNeighbours int
	// epoll holds their sockets, or is -1 until the first.
	epoll   int
	events  [maxTurns]unix.EpollEvent
	message [grantSize + 1]byte

	regions regions
	// mappings and mapped are the number and the size of neighbours' regions that are mapped here.
	mappings int
	mapped   uint64
	traffic  transport.Traffic
	logged   obstacle
}

// Over returns the opener of a back end whose network is opened by open.
func Over(open transport.Opener) transport.Opener {
	return func(cfg transport.Config) (transport.Transport, error) {
		// The engine gives a quarter of Config.Budget, and the rings may take as much as all of it.
		t := &Transport{cfg: cfg, epoll: -1, conns: map[int32]*conn{}, maxNeighbours: cfg.Budget / (ringSize / 4)}
		if err := t.configure(); err != nil {
			return nil, err
		}
		cfg.Locality, cfg.Options = t.here.encode(), maps.Clone(cfg.Options)
		delete(cfg.Options, "shm")
		delete(cfg.Options, "shm_dir")
		if cfg.Name == "shm" {
			cfg.Name = "udp"
		}
		if cfg.Accept != nil {
			cfg.Accept = t.accept
		}
		opened, err := open(cfg)
		if err != nil {
			return nil, err
		}
		t.network = opened.(network)
		return t, nil
	}
}

func (t *Transport) configure() (err error) {
	var w wishes
	name, option := t.cfg.Name, strings.TrimSpace(t.cfg.Options["shm"])
	switch t.quiet = name != "auto" && name != "shm"; {
	case option != "" && option != "on" && option != "off":
		return transport.Faultf(transport.ErrInvalid, `the option "shm" is %.80q`, option).Try(`give "off", or leave it out`)
	case option == "off" && name == "shm", option == "on" && t.quiet:
		return transport.Faultf(transport.ErrInvalid, `the back end is %q, and the option "shm" is %q`, name, option).Try("leave one of them out")
	case option == "off" || t.quiet:
		w = declines
	case name == "shm":
		w = insists
	}
	if directory := cmp.Or(t.cfg.Options["shm_dir"], os.Getenv("XFAB_SHM_DIR")); directory != "" && w != declines {
		if t.directory, err = filepath.Abs(directory); err != nil {
			return transport.SystemFault("find the directory for shared memory", err)
		}
		w |= hasDirectory
		sweep(t.directory)
	}
	t.here = locate(w)
	return nil
}

func (t *Transport) openEpoll() error {
	if t.epoll >= 0 {
		return nil
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	if err = t.cfg.Poller.Add(epoll); err != nil {
		closeFile(&epoll)
	}
	t.epoll = epoll
	return err
}

// explain tells the user why a peer stays on the network.
func (t *Transport) explain(conn transport.Movable, o obstacle) {
	remote := conn.Info().Remote
	if t.quiet || o.reason == otherHost || o.reason == hostUnknown && !remote.Addr().IsLoopback() {
		return
	}
	// Namespaces that are joined by AF_XDP, and share no directory, are as good as two hosts.
	conn.Explain("no shared memory, as "+o.String(), o.reason != otherNamespace)
	if o.reason > declined && o != t.logged {
		t.logged = o
		t.cfg.Logger.Warn("xfab: a peer on this host is reached through the network", "peer", remote, "why", o.String())
	}
}

// Poll implements transport.Transport.
func (t *Transport) Poll() (busy bool, now mono.Time) {
	if t.timers.Len() == 0 {
		return t.network.Poll()
	}
	// The clock comes first, so that nothing stands between a message and its receiver.
	now = mono.Now()
	for c := t.polled.First(); c != nil; {
		next := c.link.Next()
		busy = c.poll(now) || busy
		c = next
	}
	if busy {
		t.busyAt = now
	}
	look := now.Sub(t.lookedAt) >= lookWhileBusy || now.Sub(max(t.lookedAt, t.busyAt)) >= lookInLull
	if look || t.polled.Len() == 0 || now.Sub(t.networkAt) < idleAfter || t.network.Due() <= now {
		if found, _ := t.network.Poll(); found {
			busy, t.networkAt = true, now
		}
	}
	if look {
		busy = t.look(now) || busy
	}
	return busy, now
}

// look serves the neighbours' sockets and the timers.
func (t *Transport) look(now mono.Time) (busy bool) {
	if t.lookedAt = now; len(t.conns) > 0 {
		n, _ := unix.EpollWait(t.epoll, t.events[:], 0) // an error is as good as nothing
		for _, event := range t.events[:max(n, 0)] {
			if c := t.conns[event.Fd]; c != nil && c.events != nil {
				c.readSocket()
				busy = c.poll(now) || busy
			}
		}
	}
	for turn := 0; t.timers.Due() <= now && turn < maxTurns; turn++ {
		t.timers.First().Item.tick(now)
	}
	return busy
}

// Flush implements transport.Transport.
func (t *Transport) Flush() {
	for i, c := range t.unflushed {
		c.flush()
		t.unflushed[i] = nil
	}
	t.unflushed = t.unflushed[:0]
	t.network.Flush()
}

// Due implements transport.Transport.
func (t *Transport) Due() mono.Time {
	if t.awake {
		return 0
	}
	return min(t.timers.Due(), t.network.Due())
}

// Arm implements transport.Transport.
func (t *Transport) Arm() mono.Time {
	for c := range t.polled.All {
		c.deactivate()
	}
	if t.awake, t.lookedAt = t.polled.Len() > 0, 0; t.awake {
		return 0
	}
	return min(t.timers.Due(), t.network.Arm())
}

// Addr implements transport.Transport.
func (t *Transport) Addr() netip.AddrPort { return t.network.Addr() }

// Info implements transport.Transport.
func (t *Transport) Info() transport.Info {
	info := t.network.Info()
	info.SentSHM, info.ReceivedSHM = t.traffic.SentSHM, t.traffic.ReceivedSHM
	info.Direct += t.traffic.Direct
	return info
}

// Close implements transport.Transport.
func (t *Transport) Close() error {
	for m := range t.moves.All {
		m.leave()
	}
	for _, c := range t.conns {
		c.Abort()
		c.free()
	}
	if t.regions.revokeAll(); t.epoll >= 0 {
		t.cfg.Poller.Remove(t.epoll)
		closeFile(&t.epoll)
	}
	return t.network.Close()
}
