package shm

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// The low bits of control.sleep say what a side wants to be woken for.
const (
	wakeForRecords = 1 << iota
	wakeForRoom
	oneSleep
)

// beatsPerTimeout is how often in the shorter PeerTimeout each side shows that it runs.
// The engine takes a silence of more than maxInterval for a stall.
const beatsPerTimeout, maxInterval = 16, time.Second

// bell is the message that wakes a neighbour.
var bell = []byte{0}

var (
	errClosed     = transport.Faultf(transport.ErrClosed, "this side closed the connection")
	errPeerClosed = transport.Faultf(transport.ErrPeerClosed, "the peer closed the connection")
)

// conn is a neighbour: a transport.DataConn and a transport.RMAConn.
type conn struct {
	t      *Transport
	events transport.Events
	link   container.Link[conn] // among the polled
	ours   ring
	theirs ring
	writer
	reader
	reads reads

	// activeAt dates the last traffic that Poll has seen, and active says that there was more.
	activeAt mono.Time
	active   bool
	// asleep is whether ours.sleep asks to be woken, and woken is the last sleep of theirs that was ended.
	asleep bool
	sleeps uint64
	woken  uint64
	// socket wakes, carries the files of regions, and closes with the neighbour's process.
	socket int
	hungUp bool

	admitted bool
	// ending is set once Ended is due, with why.
	ending bool
	why    error

	timer             container.Timer[ticker]
	interval          time.Duration
	beat              uint64
	heardAt, tickedAt mono.Time

	remote  netip.AddrPort
	traffic transport.Traffic
}

func (t *Transport) newConn(remote netip.AddrPort) *conn {
	t.neighbours++
	return &conn{t: t, socket: -1, remote: remote}
}

// makeRing returns the file of our ring, for the caller to send and close.
func (c *conn) makeRing() (file int, err error) {
	if file, err = newFile("xfab-ring", ringFileSize()); err != nil {
		return -1, err
	}
	if c.ours, err = mapRing(file, unix.PROT_READ|unix.PROT_WRITE); err == nil {
		err = seal(file)
	}
	if err != nil {
		closeFile(&file)
	}
	return file, err
}

// mapPeer maps the neighbour's ring, and closes its file.
func (c *conn) mapPeer(file int) (err error) {
	if err = checkFile(file, ringFileSize()); err != nil {
		discard([]int{file})
		return err
	}
	defer closeFile(&file)
	c.theirs, err = mapRing(file, unix.PROT_READ)
	return err
}

// adopt takes the socket, which free closes.
func (c *conn) adopt(socket int) error {
	// This bounds the descriptors that a neighbour can leave in flight on our account.
	const sendBuffer = 16 << 10
	if c.socket = socket; !withinShare(socket, 3) {
		return unix.EMFILE
	}
	if err := unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer); err != nil {
		return err
	}
	c.t.conns[int32(socket)] = c
	return c.watch(unix.EPOLL_CTL_ADD, unix.EPOLLONESHOT) // silent until start
}

func (c *conn) watch(op int, events uint32) error {
	return unix.EpollCtl(c.t.epoll, op, c.socket, &unix.EpollEvent{Events: events, Fd: int32(c.socket)})
}

// start ends the move. timeout is the neighbour's PeerTimeout.
func (c *conn) start(timeout time.Duration) {
	_ = c.watch(unix.EPOLL_CTL_MOD, unix.EPOLLIN) // needs no memory, and so cannot fail
	now := mono.Now()
	c.interval = min(max(min(timeout, c.t.cfg.PeerTimeout)/beatsPerTimeout, 500*time.Microsecond), maxInterval)
	c.timer.Item, c.heardAt, c.tickedAt = c, now, now
	c.t.timers.Set(&c.timer, now.Add(c.interval))
	c.activate()
	c.t.awake = true
}

func (c *conn) free() {
	t := c.t
	if t.neighbours--; c.socket >= 0 {
		// Closing is not enough while the neighbour or a forked child has a copy.
		_ = unix.Shutdown(c.socket, unix.SHUT_RDWR)
		_ = c.watch(unix.EPOLL_CTL_DEL, 0) // fails if it was never added
		delete(t.conns, int32(c.socket))
		closeFile(&c.socket)
	}
	t.timers.Stop(&c.timer)
	c.link.Remove()
	for ref := range c.reads.mappings {
		c.forget(ref)
	}
	c.ours.unmap()
	c.theirs.unmap()
}

// activate has the neighbour polled for a while.
func (c *conn) activate() {
	if c.active = true; !c.link.Linked() {
		c.t.polled.Push(&c.link, c)
	}
}

// deactivate asks the neighbour to wake us, and stops polling it unless there is work.
func (c *conn) deactivate() {
	c.sleeps += oneSleep
	sleep := c.sleeps | wakeForRecords
	if c.refused {
		sleep |= wakeForRoom
	}
	c.asleep = true
	c.ours.sleep.Store(sleep)
	// What it did before it could see that must be seen now.
	if _, _, found := c.theirs.peek(c.tail); !found && !c.ending && !c.hungUp && !c.reads.pending() && !c.writable() {
		c.link.Remove()
	}
}

// wake ends the neighbour's sleep, if it is waiting for that.
func (c *conn) wake(reason uint64) {
	if sleep := c.theirs.sleep.Load(); sleep&reason != 0 && sleep != c.woken {
		// A socket that is too full for this wakes it anyway, and a closed one is noticed by Poll.
		_ = send(c.socket, nil, bell)
		c.woken = sleep
	}
}

// readSocket has the neighbour polled, since what it takes may be the one bell of this sleep.
func (c *conn) readSocket() {
	c.activate()
	c.t.awake = true
	for range maxTurns {
		n, fds, err := receive(c.socket, c.t.message[:])
		switch {
		case err == unix.EMFILE: //nolint:errorlint // it is never wrapped
		case err != nil:
			c.hungUp = c.hungUp || err != unix.EAGAIN //nolint:errorlint // the same
			return
		case n == grantSize && len(fds) == 1:
			c.takeGrant(c.t.message[:n], fds[0])
		default:
			if discard(fds); n == 0 {
				c.hungUp = true
				return
			}
		}
	}
}

// poll raises the neighbour's events, and reports whether there were any.
func (c *conn) poll(now mono.Time) (busy bool) {
	if c.asleep {
		c.asleep, c.t.awake = false, true
		c.ours.sleep.Store(0)
	}
	c.theirs.header(c.tail + lineSize).Load() // A record's second line then comes with its first.
	if _, _, found := c.theirs.peek(c.tail); found {
		busy, c.heardAt = true, now
		c.receive()
	} else if c.hungUp {
		c.end(c.whyGone())
	}
	if c.refused && c.writable() && !c.ending {
		busy, c.refused, c.heardAt = true, false, now
		c.events.Writable()
	}
	if c.reads.pending() {
		busy = true
		c.serveReads()
	}
	switch {
	case c.ending && !c.reads.pending():
		c.free()
		c.events.Ended(c.why)
		return true
	case busy || c.active:
		c.activeAt, c.active = now, false
	case now.Sub(c.activeAt) >= idleAfter:
		c.deactivate()
	}
	return busy
}

func (c *conn) whyGone() error {
	switch c.theirs.state.Load() {
	case stateOpen:
		return transport.Faultf(transport.LostGone, "the process at %v has ended", c.remote).Try("see why, then connect again")
	case stateClosed:
		return errPeerClosed
	}
	return transport.Faultf(transport.LostCut, "%v cut the connection", c.remote).
		Try("check whether this process was stopped for longer than the peer's PeerTimeout")
}

// tick shows that this process runs, and gives up a neighbour that does not.
func (c *conn) tick(now mono.Time) {
	c.ours.beat.Store(uint64(now))
	c.ours.head.Store(c.head)
	// Pages that were overwritten must not hold the connection up in silence.
	head := c.theirs.head.Load()
	if _, _, found := c.theirs.peek(c.tail); found || c.writable() {
		c.activate()
		c.t.awake = true
	} else if head > c.tail {
		c.violate("a record is missing from its ring")
	}
	c.ours.tail.Store(c.told)
	// Its silence may be ours, as when the whole host was suspended.
	if late := now.Sub(c.tickedAt) - 2*c.interval; late > 0 {
		c.heardAt = min(c.heardAt.Add(late), now)
	}
	c.tickedAt = now
	if timeout := c.t.cfg.PeerTimeout; c.silence(now) >= timeout {
		c.end(transport.Faultf(transport.LostSilent, "nothing was heard from %v for %v", c.remote, timeout).
			Try("check that its process is running and not stopped"))
	}
	c.sweepMappings()
	// On a grid, one waking serves every neighbour.
	grid := mono.Time(c.interval)
	c.t.timers.Set(&c.timer, (now/grid+1)*grid)
}

func (c *conn) silence(now mono.Time) time.Duration {
	if beat := c.theirs.beat.Load(); beat != c.beat {
		c.beat, c.heardAt = beat, now
	}
	return now.Sub(c.heardAt)
}

func (c *conn) violate(what string) {
	c.end(transport.Faultf(transport.LostProtocol, "%v broke the protocol: %s", c.remote, what))
}

// end has the next poll raise Ended. The neighbour reads no more of our ring.
func (c *conn) end(why error) { c.finish(stateAborted, why) }

func (c *conn) finish(state uint64, why error) {
	if !c.ending {
		c.ending, c.why, c.t.awake = true, why, true
		c.ours.state.Store(state)
		c.activate()
	}
}

// Close implements transport.Conn. The neighbour's mapping outlasts ours, so there is nothing to wait for.
func (c *conn) Close() {
	c.flush()
	c.finish(stateClosed, nil)
}

// Abort implements transport.Conn.
func (c *conn) Abort() { c.end(nil) }

// Admit implements transport.Conn.
func (c *conn) Admit() { c.admitted = true }

// Info implements transport.Conn.
func (c *conn) Info() transport.ConnInfo {
	info := transport.ConnInfo{Remote: c.remote, Device: "memfd", Send: "shm", Receive: "shm", Bulk: "shm", Traffic: c.traffic}
	if !c.ending {
		info.Silence = c.silence(mono.Now())
	}
	return info
}

// Revoke implements transport.DataConn. SendData has copied the data already.
func (c *conn) Revoke(any, region.Verdict) {}
