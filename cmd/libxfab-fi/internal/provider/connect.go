//go:build provider

package provider

// Connections of FI_EP_MSG endpoints. fi_connect is Connect; a connection request
// is a call of Admit, which returns when the program accepts or rejects it.

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/greeting"
	"github.com/xfab-io/xfab/fabric"
)

const (
	maxRequests = 4096 // that a listener's program has yet to answer

	// A rejection's data travels at the end of the reason that Admit gives.
	rejectionText = "the program called fi_reject"
	rejectionData = " with data "
)

// listening guards every listener and request. It is taken after a domain's lock.
var listening struct {
	sync.Mutex
	requests map[fi.Pointer]*ConnRequest // by handle
}

// A Listener is a passive endpoint.
type Listener struct {
	fabric    *Fabric
	fid       fi.Pointer
	host      *host
	eq        *EventQueue
	open      bool
	accepting sync.Mutex            // see accept
	requests  map[*ConnRequest]bool // those that no endpoint was made for
}

type ConnRequest struct {
	listener *Listener
	Handle   fi.Pointer // fi_info.handle
	peer     *fabric.Peer
	From     netip.AddrPort
	hello    greeting.Greeting
	taken    bool        // by an endpoint, which now frees it
	answered bool        // by the program or by time
	answer   chan answer // to Admit
}

type answer struct {
	reply []byte
	err   error
}

func NewListener(f *Fabric, fid fi.Pointer, src netip.AddrPort) (l *Listener, err error) {
	l = &Listener{fabric: f, fid: fid, requests: map[*ConnRequest]bool{}}
	if l.host, err = openHost(src, l.admit); err == nil {
		f.users.Add(1)
	}
	return l, err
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
	l.open = true
	return nil
}

func (l *Listener) admit(p *fabric.Peer) ([]byte, error) {
	hello, err := greeting.Parse(p.Hello(), true)
	if err != nil {
		return nil, err
	}
	r := &ConnRequest{listener: l, peer: p, hello: hello, From: hello.From, answer: make(chan answer, 1)}
	if from, err := netip.ParseAddrPort(p.Addr()); err == nil {
		r.From = from
	}
	if err := l.announce(r); err != nil {
		return nil, err
	}
	timeout := time.AfterFunc(l.host.limits.PeerTimeout, func() {
		r.reply(nil, errors.New("the program called neither fi_accept nor fi_reject in time"))
	})
	defer timeout.Stop()
	a := <-r.answer
	return a.reply, a.err
}

func (l *Listener) announce(r *ConnRequest) error {
	listening.Lock()
	defer listening.Unlock()
	switch {
	case !l.open:
		return errors.New("the passive endpoint is not listening")
	case len(l.requests) >= maxRequests:
		return fmt.Errorf("the program has %d connection requests to answer; try later", maxRequests)
	case listening.requests == nil:
		listening.requests = map[fi.Pointer]*ConnRequest{}
	}
	r.Handle = fi.NewConnReq()
	l.requests[r], listening.requests[r.Handle] = true, r
	l.eq.push(&Event{Kind: fi.ConnReq, Owner: l.fid, Request: r, Data: r.hello.Data})
	return nil
}

// reply answers the request, and reports whether it was the first to.
func (r *ConnRequest) reply(reply []byte, err error) bool {
	listening.Lock()
	defer listening.Unlock()
	if r.answered {
		return false
	}
	r.answered = true
	r.answer <- answer{reply, err}
	return true
}

// accept is reply for a welcome. It returns once that has taken effect, since
// closing the peer any sooner would reject it.
func (r *ConnRequest) accept(reply []byte) bool {
	l := r.listener
	l.accepting.Lock() // so that no other caller takes this peer from the host
	defer l.accepting.Unlock()
	if !r.reply(reply, nil) {
		return false
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		select {
		case <-r.peer.Done(): // the dialer has left, which the endpoint will report
			stop()
		case <-ctx.Done():
		}
	}()
	for {
		if p, err := l.host.Accept(ctx); err != nil || p == r.peer {
			return true
		}
	}
}

// discard frees the request, and turns its dialer away unless it has been answered.
func (r *ConnRequest) discard() {
	r.reply(nil, errors.New("the program closed its endpoint"))
	listening.Lock()
	defer listening.Unlock()
	if listening.requests[r.Handle] == r {
		delete(listening.requests, r.Handle)
		delete(r.listener.requests, r)
		fi.FreeConnReq(r.Handle)
	}
}

var errNoRequest = fi.Errorf(fi.ErrInvalid, "the handle is not that of an open connection request")

func checkCMData(data []byte) error {
	if len(data) > fi.MaxCMData {
		return fi.Errorf(fi.ErrInvalid, "%d bytes of connection data are more than the %d of FI_OPT_CM_DATA_SIZE", len(data), fi.MaxCMData)
	}
	return nil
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
	text := rejectionText
	if len(data) > 0 {
		text += rejectionData + hex.EncodeToString(data)
	}
	r.reply(nil, errors.New(text))
	if !taken {
		r.discard()
	}
	return nil
}

// rejectedWith returns the data of the fi_reject that caused err, if any.
func rejectedWith(err error) []byte {
	reason, _ := fabric.RejectReason(err)
	_, digits, _ := strings.Cut(reason, rejectionText+rejectionData)
	data, _ := hex.DecodeString(digits) // another program's reason has none
	return data
}

// Close leaves accepted connections open.
func (l *Listener) Close() error {
	listening.Lock()
	requests := l.requests
	l.open, l.requests = false, nil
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

// OpenConnected makes e an FI_EP_MSG endpoint: for the request with this handle,
// or else one that will dial.
func (e *Endpoint) OpenConnected(src, dest netip.AddrPort, handle fi.Pointer) (err error) {
	d := e.domain
	e.only = &route{endpoint: e, name: dest}
	d.mu.Lock()
	h := d.dialer
	switch {
	case handle != nil:
		if e.request, err = takeRequest(handle); err == nil {
			h, e.only.name = e.request.listener.host, e.request.From
		}
	case h != nil:
		h.users.Add(1)
	default:
		h, err = openHost(src, nil)
	}
	if err != nil {
		d.mu.Unlock()
		return err
	}
	if err = e.attach(h); err == nil && handle == nil {
		d.dialer = h
	}
	d.mu.Unlock()
	if err != nil {
		if e.request != nil {
			e.request.discard()
		}
		h.release()
	}
	return err
}

// takeRequest gives the caller a request and one use of its listener's host.
func takeRequest(handle fi.Pointer) (*ConnRequest, error) {
	listening.Lock()
	defer listening.Unlock()
	r := listening.requests[handle]
	if r == nil || !r.listener.requests[r] {
		return nil, errNoRequest
	}
	delete(r.listener.requests, r)
	r.taken = true
	r.listener.host.users.Add(1)
	return r, nil
}

// begin checks what fi_connect and fi_accept have in common, and enables e.
func (e *Endpoint) begin(accepting bool, data []byte) error {
	switch {
	case e.only == nil:
		return fi.Errorf(fi.ErrNoSys, "an FI_EP_RDM endpoint connects by itself")
	case e.started:
		return fi.Errorf(fi.ErrBadState, "an endpoint connects once; open a new one")
	case accepting != (e.request != nil):
		return fi.Errorf(fi.ErrBadState, "fi_accept is for an endpoint opened with a connection request's info, and fi_connect for any other")
	}
	if err := checkCMData(data); err != nil {
		return err
	}
	return e.enableLocked()
}

func (e *Endpoint) Connect(to netip.AddrPort, data []byte) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if err := e.begin(false, data); err != nil {
		return err
	}
	r := e.only
	if !to.IsValid() {
		to = r.name
	}
	if err := checkDialable(to); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	e.started, r.name, r.stopDial = true, to, stop
	hello := e.greeting(to, bytes.Clone(data))
	go func() {
		defer stop()
		p, g, err := e.channel.host.dial(ctx, hello)
		e.domain.mu.Lock()
		defer e.domain.mu.Unlock()
		switch {
		case ctx.Err() != nil:
			if err == nil {
				go p.Close()
			}
		case err == nil:
			e.establish(p, g, g.Data)
		default:
			r.abandon(err)
			e.eq.push(&Event{Owner: e.fid, Err: err, Data: rejectedWith(err)})
		}
	}()
	return nil
}

func (e *Endpoint) Accept(data []byte) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if err := e.begin(true, data); err != nil {
		return err
	}
	r := e.request
	e.started = true
	if !r.accept(e.greeting(r.From, data).Marshal()) {
		err := fi.Errorf(fi.ErrConnAborted, "the request from %v has been rejected or has expired; accept within FI_XFAB_PEER_TIMEOUT", r.From)
		e.only.abandon(err)
		return err
	}
	e.establish(r.peer, r.hello, nil)
	return nil
}

func (e *Endpoint) establish(p *fabric.Peer, g greeting.Greeting, data []byte) {
	e.awaitNotices(p)
	e.only.adopt(p, g)
	e.eq.push(&Event{Kind: fi.Connected, Owner: e.fid, Data: data})
}

// Name is the address at which the listener is reached.
func (l *Listener) Name() netip.AddrPort { return l.host.name }

// Name is the address at which e is reached.
func (e *Endpoint) Name() netip.AddrPort { return e.channel.host.name }

// PeerName returns the zero value unless e is connected.
func (e *Endpoint) PeerName() netip.AddrPort {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.only == nil || e.only.peer == nil {
		return netip.AddrPort{}
	}
	return e.only.name
}

func (e *Endpoint) Shutdown() error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.only == nil || !e.started {
		return fi.ErrNotConnected
	}
	e.sendInjected()
	e.disconnect()
	return nil
}

// disconnect ends the connection, and with it every operation. It releases the lock meanwhile.
func (e *Endpoint) disconnect() {
	e.only.abandon(errCanceled)
	e.channel.flush()
	if p := e.only.peer; p != nil {
		e.domain.mu.Unlock()
		defer e.domain.mu.Lock()
		if err := p.Close(); err != nil {
			LogFailure(err.Error())
		}
	}
}
