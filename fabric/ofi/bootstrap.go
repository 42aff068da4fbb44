//go:build ofi && linux && cgo

package ofi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
)

// Each bootstrap connection has a goroutine, which does all its waiting and
// hands what it learns to Poll through device.later. It touches nothing else.

// bootstrapConn is a link's bootstrap connection. Its end is the end of the link.
type bootstrapConn struct{ *net.TCPConn }

func (c bootstrapConn) remote() netip.AddrPort {
	return unmap(c.RemoteAddr().(*net.TCPAddr).AddrPort())
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// send writes without waiting. A greeting always fits a new connection, and a
// doorbell that does not fit is behind others.
func (c bootstrapConn) send(b []byte) {
	c.control(func(fd int) { _, _ = unix.SendmsgN(fd, b, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) })
}

// peerClosed asks the kernel, without waiting for the goroutine, whether the peer has closed.
func (c bootstrapConn) peerClosed() (closed bool) {
	c.control(func(fd int) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		closed = n > 0
	})
	return closed
}

func (c bootstrapConn) control(f func(fd int)) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) }) // fails only once it is closed
	}
}

func (d *device) greeting(id uint64) *greeting {
	g := &greeting{version: version, id: id, title: d.provider.title, name: d.provider.name}
	if d.provider.waitFD < 0 {
		g.flags = flagDoorbell
	}
	return g
}

func (d *device) Dial(to netip.AddrPort, ev rdma.LinkEvents) (rdma.Link, error) {
	if err := d.usable(); err != nil {
		return nil, err
	}
	l := d.newLink(to)
	l.ev, l.dialed = ev, true
	d.links[l.id] = l
	ctx, cancel := context.WithCancel(d.ctx)
	l.closeConn = cancel
	hello := d.greeting(l.id)
	if d.profile.hasCookie {
		hello.flags, hello.cookie = hello.flags|flagCookie, d.profile.cookie
	}
	d.goroutines.Go(func() {
		defer cancel()
		conn, answer, err := d.greet(ctx, to, hello)
		if err != nil {
			d.later(func() { l.fail(err) })
			return
		}
		device := d.deviceOf(conn)
		d.later(func() {
			l.device = device
			l.answered(conn, &answer)
		})
		d.watch(conn, l)
	})
	return l, nil
}

// greet exchanges greetings over a new connection, which is closed when ctx ends.
func (d *device) greet(ctx context.Context, to netip.AddrPort, hello *greeting) (bootstrapConn, greeting, error) {
	dialer := net.Dialer{KeepAlive: -1}
	// The peer takes this connection's source for our fabric address.
	if d.bound.IsValid() && !d.bound.IsUnspecified() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(d.bound, 0))
	}
	tcp, err := dialer.DialContext(ctx, "tcp", to.String())
	if err != nil {
		return bootstrapConn{}, greeting{}, d.dialFault(to, err)
	}
	conn := bootstrapConn{tcp.(*net.TCPConn)}
	context.AfterFunc(ctx, func() { conn.Close() })
	conn.send(hello.encode())
	answer, err := readGreeting(conn)
	if err != nil {
		return conn, answer, d.notXfabFault(to)
	}
	return conn, answer, nil
}

// Probe uses a new connection, since TCP doubles its wait on those that an outage
// has hit. For a fabric of its own, an answer over TCP would prove nothing.
func (l *link) Probe() {
	d := l.d
	if !l.dialed || !d.profile.overIP {
		return
	}
	hello := d.greeting(l.peerID)
	hello.flags |= flagProbe
	d.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(d.ctx, d.cfg.PeerTimeout/4)
		defer cancel()
		if _, answer, err := d.greet(ctx, l.remote, hello); err == nil && answer.id == l.id {
			d.later(l.alive)
		}
	})
}

// probed answers a Probe.
func (d *device) probed(conn bootstrapConn, id uint64) {
	if l := d.links[id]; l != nil {
		conn.send(d.greeting(l.peerID).encode())
		l.alive()
	}
	conn.Close()
}

func (l *link) alive() {
	if !l.closed {
		l.ev.Alive()
	}
}

// watch takes doorbells until the connection ends.
func (d *device) watch(conn bootstrapConn, l *link) {
	var bells [64]byte
	for {
		if _, err := conn.Read(bells[:]); err != nil {
			d.later(l.lost)
			return
		}
		d.activity.rang.Store(true)
		d.cfg.Poller.Wake()
	}
}

// listen accepts bootstrap connections until the listener closes.
func (d *device) listen() {
	greeting := make(chan struct{}, d.cfg.MaxConns) // a place for each that has yet to greet
	for {
		conn, err := d.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			d.drop("bootstrap_accept")
			time.Sleep(10 * time.Millisecond)
			continue
		}
		select {
		case greeting <- struct{}{}:
			d.goroutines.Go(func() { d.serve(bootstrapConn{conn}, greeting) })
		default:
			d.drop("bootstrap_full")
			conn.Close()
		}
	}
}

func (d *device) serve(conn bootstrapConn, place <-chan struct{}) {
	defer conn.Close()
	defer context.AfterFunc(d.ctx, func() { conn.Close() })()
	_ = conn.SetReadDeadline(time.Now().Add(d.cfg.PeerTimeout)) // if this fails, so does the read
	hello, err := readGreeting(conn)
	<-place
	if err != nil {
		d.drop("bad_greeting")
		return
	}
	if hello.flags&flagProbe != 0 {
		d.later(func() { d.probed(conn, hello.id) })
		_, _ = conn.Read(make([]byte, 1)) // until probed closes it
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	l := d.newLink(conn.remote())
	l.device = d.deviceOf(conn)
	d.later(func() { l.greeted(conn, &hello) })
	d.watch(conn, l)
}

// greeted answers a dialer.
func (l *link) greeted(conn bootstrapConn, hello *greeting) {
	d := l.d
	l.closeConn = func() { conn.Close() }
	verdict := d.check(hello)
	switch {
	case verdict != welcome:
	case d.incoming == nil:
		verdict = notListening
	case d.usable() != nil:
		verdict = noRoom
	case l.resolve(conn, hello) != nil:
		verdict = badAddress
	default:
		d.links[l.id] = l
		if l.ev = d.incoming(l); l.ev == nil {
			verdict = noRoom
		}
	}
	answer := d.greeting(l.id)
	if verdict != welcome {
		answer.verdict, answer.id, answer.name = verdict, 0, nil
		defer l.Close()
	}
	if verdict == wrongVersion {
		d.cfg.Logger.Warn("refused a peer", "cause", rdma.OtherVersion(l.remote, hello.version))
		// Version 1 shows its user nothing of an answer but the provider's name.
		answer.verdict, answer.title = wrongProvider, fmt.Sprintf("of xfab's protocol version %d, which refuses version %d: upgrade", version, hello.version)
	}
	l.expecting = true
	l.wait()
	conn.send(answer.encode())
}

func (d *device) check(g *greeting) verdict {
	switch {
	case g.version < version:
		return wrongVersion
	case g.title != d.provider.title:
		return wrongProvider
	case d.profile.hasCookie && g.flags&flagCookie != 0 && g.cookie != d.profile.cookie:
		return wrongCookie
	}
	return welcome
}

// answered takes a listener's greeting, and begins to probe the fabric.
func (l *link) answered(conn bootstrapConn, answer *greeting) {
	if l.closed {
		return
	}
	verdict := cmp.Or(answer.verdict, l.d.check(answer))
	if answer.version != version {
		verdict = wrongVersion
	}
	if verdict != welcome {
		l.fail(l.d.refusedFault(l.remote, verdict, answer))
	} else if err := l.resolve(conn, answer); err != nil {
		l.fail(transport.Faultf(transport.ErrUnreachable, "%s cannot use the fabric address of %v: %v", l.d.provider.title, l.remote, err))
	} else {
		l.probing = true
		l.wait()
	}
}

func (d *device) refusedFault(peer netip.AddrPort, v verdict, answer *greeting) error {
	switch v {
	case wrongVersion:
		return rdma.OtherVersion(peer, answer.version)
	case wrongProvider:
		return transport.Faultf(transport.ErrRefused, "%v uses the provider %q and this side %q", peer, answer.title, d.provider.title).
			Try("give both sides the same Backend")
	case wrongCookie:
		word, remedy := d.profile.describeCookie()
		return transport.Faultf(transport.ErrAuth, "%v has a different %s", peer, word).Try("%s", remedy)
	case notListening:
		return transport.Faultf(transport.ErrRefused, "the endpoint at %v accepts nobody", peer).Try("open it with Listen set")
	case noRoom:
		return transport.Faultf(transport.ErrRefused, "%v has no room for another peer", peer).Try("raise its MaxPeers or Budget")
	case badAddress:
		return transport.Faultf(transport.ErrUnreachable, "%v cannot use this side's fabric address", peer).
			Try("check that both hosts are on one %s network", answer.title)
	}
	return transport.Faultf(transport.ErrRefused, "%v refused for a reason newer than this version of xfab (code %d)", peer, v)
}

func (d *device) dialFault(to netip.AddrPort, err error) error {
	if errors.Is(err, syscall.ECONNREFUSED) {
		return transport.Faultf(transport.ErrRefused, "nothing listens at %v", to).
			Try("start the peer with the %s back end, which listens on that TCP port", d.cfg.Name)
	}
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		err = call.Err
	}
	if errors.Is(err, syscall.EMFILE) {
		return transport.Faultf(transport.ErrLimit, "cannot connect to %v: %v", to, err).Try("raise ulimit -n")
	}
	return transport.Faultf(transport.ErrUnreachable, "cannot reach %v over TCP: %v", to, err).Try("check the address and the route")
}

func (d *device) notXfabFault(to netip.AddrPort) error {
	return transport.Faultf(transport.ErrRefused, "what listens at %v did not greet as xfab does", to).
		Try("check the port, and that the peer uses the %s back end", d.cfg.Name)
}
