package tcp

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// readSize is the most that one Receive takes.
	readSize = 256 << 10
	// maxQueued is how much a link holds beyond its socket. Further packets are dropped.
	maxQueued = 256 << 10
)

// tunnel is a netio.Port whose packets go by TCP connections.
type tunnel struct {
	t     *Transport
	links map[netip.AddrPort]*link
	// unread and unflushed hold the links that may have packets to give, and those that have some to send.
	unread, unflushed container.List[link]
	arrivals, errors  []netio.Arrival
	buffer            []byte
	vector            vector
	// addresses is read once, to name devices.
	addresses []localRail
}

// link is the way to one remote address. At the dialer it outlives its connections: the
// sessions repair what the last one lost, and the listener follows them to the next.
type link struct {
	*socket // nil while there is no connection
	tunnel  *tunnel
	remote  netip.AddrPort
	ours    netip.Addr
	dialer  bool
	// heard says that a packet has come by this connection.
	heard bool
	// ending says that the connection is broken, and errno why, if a write has found out.
	ending bool
	errno  unix.Errno
	routes container.List[route]
	// out has yet to be written, and partial is the start of a packet.
	out, partial              []byte
	unreadLink, unflushedLink container.Link[link]
}

func (p *tunnel) linkTo(remote netip.AddrPort, dialer bool) *link {
	if p.links[remote] == nil {
		p.links[remote] = &link{tunnel: p, remote: remote, dialer: dialer}
	}
	return p.links[remote]
}

func (p *tunnel) accept(s *socket, remote netip.AddrPort) {
	p.linkTo(remote, false).disconnect(0)
	l := p.linkTo(remote, false)
	if l.use(s); l.routes.Len() > 0 {
		s.joinSession()
	}
	l.ready(readable)
}

func (l *link) use(s *socket) {
	l.socket, s.owner, l.ours = s, l, s.local().Addr()
	l.heard, l.ending, l.errno = false, false, 0
	// TCP backs off for longer than an outage lasts, so a new connection is sooner through.
	s.set(unix.SOL_TCP, unix.TCP_USER_TIMEOUT, int(min(max(s.t.cfg.PeerTimeout/4, time.Second), time.Minute).Milliseconds()))
}

func (l *link) connect() {
	t := l.tunnel.t
	t.readClock()
	s, err := t.connect(t.cfg.Listen.Addr(), t.cfg.Device, l.remote, l)
	if err != nil {
		l.report(failure(cannotConnect, err).errno)
		return
	}
	hello := newHello(forPackets, sessionID{}, 0)
	l.out = append(l.out[:0], hello[:]...)
	l.use(s)
}

// disconnect ends the connection, which has failed with errno unless that is zero.
func (l *link) disconnect(errno unix.Errno) {
	switch {
	case l.socket == nil:
	case errno == 0:
		l.close()
	default:
		l.reset()
	}
	l.socket, l.out, l.partial = nil, nil, nil
	l.unreadLink.Remove()
	l.unflushedLink.Remove()
	switch {
	case l.routes.Len() == 0:
		delete(l.tunnel.links, l.remote)
	case l.dialer && !l.heard && errno != unix.ETIMEDOUT:
		l.report(errno)
	case !l.dialer && errno == unix.EPIPE:
		l.report(unix.ECONNREFUSED) // Its process has probably ended. If not, it is soon heard again.
	}
}

// report tells the link's sessions of a failure, as ICMP would.
func (l *link) report(errno unix.Errno) {
	for r := range l.routes.All {
		if p := l.tunnel; r.quote != nil {
			p.errors = append(p.errors, netio.Arrival{Data: r.quote, Remote: l.remote, Local: l.ours, ICMP: errno, Reporter: l.remote.Addr()})
			r.quote = nil
		}
	}
}

func (l *link) expired() {
	if !l.dialer && !l.heard {
		l.t.drops["tcp_stranger"]++
	}
	l.disconnect(0)
}

func (l *link) ready(events uint32) {
	if events&(readable|broken) != 0 && !l.unreadLink.Linked() {
		l.tunnel.unread.Push(&l.unreadLink, l)
	}
	if l.ending = l.ending || events&broken != 0; events&writable != 0 && len(l.out) > 0 {
		l.schedule()
	}
}

func (l *link) schedule() {
	if !l.unflushedLink.Linked() {
		l.tunnel.unflushed.Push(&l.unflushedLink, l)
	}
}

// room returns the place for a packet, which commit then queues.
func (l *link) room(size int) []byte {
	if l.socket == nil && l.dialer {
		l.connect()
	}
	l.out = slices.Grow(l.out, packetPrefix+size)
	return l.out[len(l.out):cap(l.out)][packetPrefix:][:size:size]
}

func (l *link) commit(n int) {
	if l.socket == nil || len(l.out) > maxQueued {
		l.tunnel.t.drops["tcp_unsent"]++
		return
	}
	l.out = appendPrefix(l.out, n)
	if l.out = l.out[:len(l.out)+n]; len(l.out) > maxQueued/2 {
		l.write()
	}
	l.schedule()
}

func (l *link) send(packet []byte) { l.commit(copy(l.room(len(packet)), packet)) }

// write leaves it to the events and to Receive to find that the connection has failed.
func (l *link) write() {
	if len(l.out) == 0 {
		return
	}
	l.t.expecting = true
	l.tunnel.vector.add(len(l.out), l.out)
	n, _, errno := l.tunnel.vector.transfer(unix.SYS_SENDMSG, l.fd)
	if l.out = l.out[:copy(l.out, l.out[n:])]; l.errno == 0 {
		l.errno = errno
	}
	if len(l.out) == 0 && len(l.tunnel.links) > maxTurns {
		l.out = nil // Many links must not each keep the most that they ever held.
	}
}

func (p *tunnel) Flush() {
	for l := p.unflushed.First(); l != nil; l = p.unflushed.First() {
		l.unflushedLink.Remove()
		l.write()
	}
}

func (p *tunnel) Receive() []netio.Arrival {
	p.arrivals, p.errors = append(p.arrivals[:0], p.errors...), p.errors[:0]
	if p.buffer == nil && p.unread.Len() > 0 {
		p.buffer = make([]byte, readSize)
	}
	room := p.buffer
	for turn := min(p.unread.Len(), maxTurns); turn > 0 && len(room) > 2*maxPacket; turn-- {
		room = room[p.unread.First().read(room):]
	}
	return p.arrivals
}

// read adds the link's packets to the arrivals, and returns how much of room they take.
func (l *link) read(room []byte) int {
	p := l.tunnel
	have := copy(room, l.partial)
	p.vector.add(len(room), room[have:])
	n, exhausted, errno := p.vector.transfer(unix.SYS_RECVMSG, l.fd)
	if l.unreadLink.Remove(); !exhausted || l.ending && n > 0 {
		p.unread.Push(&l.unreadLink, l)
	}
	packet, rest, ok := cutPacket(room[:have+n])
	for ; packet != nil; packet, rest, ok = cutPacket(rest) {
		if p.arrivals = append(p.arrivals, netio.Arrival{Data: packet, Remote: l.remote, Local: l.ours}); !l.heard {
			l.heard = true
			for r := range l.routes.All {
				r.describe()
			}
		}
	}
	switch l.partial = append(l.partial[:0], rest...); {
	case !ok:
		p.t.drops["tcp_bad_header"]++
		l.disconnect(unix.EPROTO)
	case errno != 0:
		l.disconnect(cmp.Or(l.errno, errno))
	}
	return have + n
}

func (p *tunnel) Reply(remote netip.AddrPort, _ netip.Addr, data []byte) {
	if l := p.links[remote]; l != nil && l.socket != nil {
		l.send(data)
	}
}

func (p *tunnel) Arm() mono.Time {
	if p.unread.Len()+p.unflushed.Len()+len(p.errors) > 0 {
		return 0
	}
	return mono.Never
}

func (p *tunnel) Addr() netip.AddrPort    { return p.t.addr }
func (p *tunnel) Capacity() int           { return 8 << 20 }
func (p *tunnel) Expire(mono.Time)        {}
func (p *tunnel) Unbound(uint16) bool     { return false }
func (p *tunnel) Drops(map[string]uint64) {}
func (p *tunnel) Overflows() uint64       { return 0 }
func (p *tunnel) Close() error            { return nil }
