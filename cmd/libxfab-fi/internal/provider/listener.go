//go:build provider

package provider

// A passive endpoint admits every dialer at once. The program's answer follows as
// the connection's first message, so it may take as long as it likes.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/greeting"
	"github.com/xfab-io/xfab/fabric"
)

const maxRequests = 4096 // that a listener's program has yet to answer

// listening guards every listener and request, and finds them by the fi_info.handle
// that names them. It is taken after a domain's lock.
var listening = struct {
	sync.Mutex
	listeners map[fi.Pointer]*Listener
	requests  map[fi.Pointer]*ConnRequest
}{listeners: map[fi.Pointer]*Listener{}, requests: map[fi.Pointer]*ConnRequest{}}

// A Listener is a passive endpoint.
type Listener struct {
	fabric   *Fabric
	fid      fi.Pointer
	host     *host
	eq       *EventQueue
	open     bool
	requests map[*ConnRequest]bool // those that no endpoint was made for
}

type ConnRequest struct {
	listener *Listener
	Handle   fi.Pointer // fi_info.handle
	peer     *fabric.Peer
	From     netip.AddrPort
	hello    greeting.Greeting
	taken    bool // by an endpoint, which now frees it
	answered bool
}

func NewListener(f *Fabric, fid fi.Pointer, src netip.AddrPort) (l *Listener, err error) {
	l = &Listener{fabric: f, fid: fid, requests: map[*ConnRequest]bool{}}
	if l.host, err = openHost(src, l.admit); err != nil {
		return nil, err
	}
	f.users.Add(1)
	listening.Lock()
	defer listening.Unlock()
	listening.listeners[fid] = l
	return l, nil
}

// Name is the address at which the listener is reached.
func (l *Listener) Name() netip.AddrPort {
	listening.Lock()
	defer listening.Unlock()
	return l.host.name
}

// SetName moves a listener that does not listen yet.
func (l *Listener) SetName(to netip.AddrPort) error {
	listening.Lock()
	old, open := l.host, l.open
	listening.Unlock()
	switch {
	case open:
		return fi.Errorf(fi.ErrBadState, "call fi_setname before fi_listen")
	case to == old.name:
		return nil
	}
	h, err := openHost(to, l.admit)
	if err != nil {
		return err
	}
	listening.Lock()
	l.host = h
	listening.Unlock()
	old.release()
	return nil
}

func (l *Listener) Bind(to Object) error {
	listening.Lock()
	defer listening.Unlock()
	eq, ok := to.(*EventQueue)
	if !ok || l.eq != nil {
		return fi.Errorf(fi.ErrInvalid, "a passive endpoint binds to one event queue")
	}
	l.eq = eq
	eq.users.Add(1)
	return nil
}

func (l *Listener) Listen() error {
	listening.Lock()
	defer listening.Unlock()
	if l.eq == nil {
		return fi.ErrNoEQ
	}
	if !l.open {
		l.open = true
		go l.serve(l.host)
	}
	return nil
}

// refusal says why the listener takes no request now.
func (l *Listener) refusal() error {
	switch {
	case !l.open:
		return errors.New("the passive endpoint is not listening")
	case len(l.requests) >= maxRequests:
		return fmt.Errorf("the program has %d connection requests to answer; try later", maxRequests)
	}
	return nil
}

func (l *Listener) admit(p *fabric.Peer) ([]byte, error) {
	if _, err := greeting.Parse(p.Hello(), true); err != nil {
		return nil, err
	}
	listening.Lock()
	defer listening.Unlock()
	return nil, l.refusal()
}

// serve announces the dialers that were admitted, until h is closed.
func (l *Listener) serve(h *host) {
	for {
		p, err := h.Accept(context.Background())
		if err != nil {
			return
		}
		l.announce(p)
	}
}

func (l *Listener) announce(p *fabric.Peer) {
	hello, _ := greeting.Parse(p.Hello(), true) // admit has checked it
	r := &ConnRequest{listener: l, peer: p, hello: hello, From: hello.From}
	if from, err := netip.ParseAddrPort(p.Addr()); err == nil {
		r.From = from
	}
	listening.Lock()
	defer listening.Unlock()
	if l.refusal() != nil {
		go p.Close()
		return
	}
	r.Handle = fi.NewConnReq()
	l.requests[r], listening.requests[r.Handle] = true, r
	l.eq.push(&Event{Kind: fi.ConnReq, Owner: l.fid, Request: r, Data: hello.Data})
}

// Close leaves accepted connections open.
func (l *Listener) Close() error {
	listening.Lock()
	requests := l.requests
	l.open, l.requests = false, nil
	delete(listening.listeners, l.fid)
	listening.Unlock()
	if l.eq != nil {
		l.eq.leave(l.fid)
	}
	for r := range requests {
		r.discard()
	}
	l.host.release()
	l.fabric.users.Add(-1)
	return nil
}

var errNoRequest = fi.Errorf(fi.ErrInvalid, "the handle is not that of an open connection request")

// takeHandle gives the caller one use of the host of the listener or request with
// this handle, and the request if it is one.
func takeHandle(handle fi.Pointer) (*host, *ConnRequest, error) {
	listening.Lock()
	defer listening.Unlock()
	l, r := listening.listeners[handle], listening.requests[handle]
	switch {
	case r != nil && r.listener.requests[r]:
		l, r.taken = r.listener, true
		delete(l.requests, r)
	case l == nil:
		return nil, nil, errNoRequest
	}
	l.host.users.Add(1)
	return l.host, r, nil
}

// firstToAnswer reports whether the caller is the one to answer the request.
func (r *ConnRequest) firstToAnswer() bool {
	listening.Lock()
	defer listening.Unlock()
	first := !r.answered
	r.answered = true
	return first
}

// discard frees the request, and turns its dialer away unless it has been answered.
func (r *ConnRequest) discard() {
	if r.firstToAnswer() {
		go r.peer.Close()
	}
	listening.Lock()
	defer listening.Unlock()
	if listening.requests[r.Handle] == r {
		delete(listening.requests, r.Handle)
		delete(r.listener.requests, r)
		fi.FreeConnReq(r.Handle)
	}
}

func Reject(handle fi.Pointer, data []byte) error {
	if err := checkCMData(data); err != nil {
		return err
	}
	listening.Lock()
	r := listening.requests[handle]
	taken := r != nil && r.taken
	listening.Unlock()
	if r == nil {
		return errNoRequest
	}
	if r.firstToAnswer() {
		_ = r.peer.Send(context.Background(), tagRejected, data) // fails only if the dialer has left
		go r.peer.Close()
	}
	if !taken {
		r.discard()
	}
	return nil
}
