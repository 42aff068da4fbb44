//go:build provider

package main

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

	"github.com/xfab-io/xfab/fabric"
)

const (
	maxRequests = 4096 // that a listener's program has yet to answer

	// A rejection's data travels at the end of its text.
	rejectionText = "the program called fi_reject"
	rejectionData = " with data "
)

// listening guards every listener and request. It is taken after a domain's lock.
var listening struct {
	sync.Mutex
	requests map[uintptr]*connRequest // by ticket
}

// A listener is a passive endpoint.
type listener struct {
	fabric   *fabricObject
	fid      descriptor
	host     *host
	eq       *eventQueue
	open     bool
	requests map[*connRequest]bool // those that no endpoint was made for
}

type connRequest struct {
	listener *listener
	ticket   uintptr // fi_info.handle
	peer     *fabric.Peer
	from     netip.AddrPort
	hello    greeting
	taken    bool        // by an endpoint, which now frees it
	answered bool        // by the program or by time
	answer   chan answer // to Admit
}

type answer struct {
	reply []byte
	err   error
}

func newListener(f *fabricObject, fid descriptor, src netip.AddrPort) (l *listener, err error) {
	l = &listener{fabric: f, fid: fid, requests: map[*connRequest]bool{}}
	if l.host, err = openHost(src, l.admit); err == nil {
		f.users.Add(1)
	}
	return l, err
}

func (l *listener) bind(to closer) error {
	listening.Lock()
	defer listening.Unlock()
	eq, ok := to.(*eventQueue)
	if !ok || l.eq != nil {
		return refuse(eInvalid, "a passive endpoint binds to one event queue")
	}
	l.eq = eq
	eq.users.Add(1)
	return nil
}

func (l *listener) listen() error {
	listening.Lock()
	defer listening.Unlock()
	if l.eq == nil {
		return eNoEQ
	}
	l.open = true
	return nil
}

func (l *listener) admit(p *fabric.Peer) ([]byte, error) {
	hello, err := parseGreeting(p.Hello(), true)
	if err != nil {
		return nil, err
	}
	r := &connRequest{listener: l, peer: p, hello: hello, from: hello.from, answer: make(chan answer, 1)}
	if from, err := netip.ParseAddrPort(p.Addr()); err == nil {
		r.from = from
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

func (l *listener) announce(r *connRequest) error {
	listening.Lock()
	defer listening.Unlock()
	switch {
	case !l.open:
		return errors.New("the passive endpoint is not listening")
	case len(l.requests) >= maxRequests:
		return fmt.Errorf("the program has %d connection requests to answer; try later", maxRequests)
	case listening.requests == nil:
		listening.requests = map[uintptr]*connRequest{}
	}
	r.ticket = newTicket()
	l.requests[r], listening.requests[r.ticket] = true, r
	l.eq.push(&event{kind: fiConnReq, owner: l.fid, request: r, data: r.hello.data})
	return nil
}

// reply answers the request, and reports whether it was the first to.
func (r *connRequest) reply(reply []byte, err error) bool {
	listening.Lock()
	defer listening.Unlock()
	if r.answered {
		return false
	}
	r.answered = true
	r.answer <- answer{reply, err}
	return true
}

// discard frees the request, and turns its dialer away unless it has been answered.
func (r *connRequest) discard() {
	r.reply(nil, errors.New("the program closed its endpoint"))
	listening.Lock()
	defer listening.Unlock()
	if listening.requests[r.ticket] == r {
		delete(listening.requests, r.ticket)
		delete(r.listener.requests, r)
		freeTicket(r.ticket)
	}
}

var errNoRequest = refuse(eInvalid, "the handle is not that of an open connection request")

func checkCMData(data []byte) error {
	if len(data) > maxCMData {
		return refuse(eInvalid, "%d bytes of connection data are more than the %d of FI_OPT_CM_DATA_SIZE", len(data), maxCMData)
	}
	return nil
}

func reject(ticket uintptr, data []byte) error {
	if err := checkCMData(data); err != nil {
		return err
	}
	listening.Lock()
	r := listening.requests[ticket]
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
	_, digits, _ := strings.Cut(err.Error(), rejectionText+rejectionData)
	data, _ := hex.DecodeString(digits) // decodes up to whatever follows
	return data
}

// close leaves accepted connections open.
func (l *listener) close() error {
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

// openConnected makes e an FI_EP_MSG endpoint: for the request with this ticket,
// or else one that will dial.
func (e *endpoint) openConnected(src, dest netip.AddrPort, ticket uintptr) (err error) {
	d := e.domain
	e.only = &route{endpoint: e, name: dest}
	d.mu.Lock()
	h := d.dialer
	switch {
	case ticket != 0:
		if e.request, err = takeRequest(ticket); err == nil {
			h, e.only.name = e.request.listener.host, e.request.from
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
	if err = e.attach(h); err == nil && ticket == 0 {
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
func takeRequest(ticket uintptr) (*connRequest, error) {
	listening.Lock()
	defer listening.Unlock()
	r := listening.requests[ticket]
	if r == nil || !r.listener.requests[r] {
		return nil, errNoRequest
	}
	delete(r.listener.requests, r)
	r.taken = true
	r.listener.host.users.Add(1)
	return r, nil
}

// begin checks what fi_connect and fi_accept have in common, and enables e.
func (e *endpoint) begin(accepting bool, data []byte) error {
	switch {
	case e.only == nil:
		return refuse(eNoSys, "an FI_EP_RDM endpoint connects by itself")
	case e.started:
		return refuse(eBadState, "an endpoint connects once; open a new one")
	case accepting != (e.request != nil):
		return refuse(eBadState, "fi_accept is for an endpoint opened with a connection request's info, and fi_connect for any other")
	}
	if err := checkCMData(data); err != nil {
		return err
	}
	return e.enableLocked()
}

func (e *endpoint) connect(to netip.AddrPort, data []byte) error {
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
			e.establish(p, g, g.data)
		default:
			r.abandon(err)
			e.eq.push(&event{owner: e.fid, err: err, data: rejectedWith(err)})
		}
	}()
	return nil
}

func (e *endpoint) accept(data []byte) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if err := e.begin(true, data); err != nil {
		return err
	}
	r := e.request
	e.started = true
	if !r.reply(e.greeting(r.from, data).marshal(), nil) {
		err := refuse(eConnAborted, "the request from %v has been rejected or has expired; accept within FI_XFAB_PEER_TIMEOUT", r.from)
		e.only.abandon(err)
		return err
	}
	e.establish(r.peer, r.hello, nil)
	return nil
}

func (e *endpoint) establish(p *fabric.Peer, g greeting, data []byte) {
	e.awaitNotices(p)
	e.only.adopt(p, g)
	e.eq.push(&event{kind: fiConnected, owner: e.fid, data: data})
}

// peerName returns the zero value unless e is connected.
func (e *endpoint) peerName() netip.AddrPort {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.only == nil || e.only.peer == nil {
		return netip.AddrPort{}
	}
	return e.only.name
}

func (e *endpoint) shutdown() error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.only == nil || !e.started {
		return eNotConnected
	}
	e.sendInjected()
	e.hangUp()
	return nil
}

// hangUp ends the connection, and with it every operation. It releases the lock meanwhile.
func (e *endpoint) hangUp() {
	e.only.abandon(errCanceled)
	e.channel.flush()
	if p := e.only.peer; p != nil {
		e.domain.mu.Unlock()
		defer e.domain.mu.Lock()
		if err := p.Close(); err != nil {
			logLine(failure, err.Error())
		}
	}
}
