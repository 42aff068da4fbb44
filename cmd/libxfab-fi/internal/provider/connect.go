//go:build provider

package provider

// Connections of FI_EP_MSG endpoints. The listener's side is in listener.go.

import (
	"bytes"
	"context"
	"errors"
	"net/netip"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/greeting"
	"github.com/xfab-io/xfab/fabric"
)

// The tags of the answer to a connection request: a greeting, or the data of fi_reject.
const (
	tagAccepted = tagUntagged | 1<<60
	tagRejected = tagAccepted | 1
)

func checkCMData(data []byte) error {
	if len(data) > fi.MaxCMData {
		return fi.Errorf(fi.ErrInvalid, "%d bytes of connection data are more than the %d of FI_OPT_CM_DATA_SIZE", len(data), fi.MaxCMData)
	}
	return nil
}

// OpenConnected makes e an FI_EP_MSG endpoint: for the request with this handle,
// or else one that will dial, from the address of the listener with this handle if any.
func (e *Endpoint) OpenConnected(src, dest netip.AddrPort, handle fi.Pointer) (err error) {
	d := e.domain
	e.only = &route{endpoint: e, name: dest}
	d.mu.Lock()
	h := d.dialer
	switch {
	case handle != nil:
		if h, e.request, err = takeHandle(handle); e.request != nil {
			e.only.name = e.request.From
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
		p, g, err := e.channel.host.request(ctx, hello)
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
			e.eq.push(&Event{Owner: e.fid, Err: err, Data: g.Data})
		}
	}()
	return nil
}

// request dials a listener and waits for its program's answer. After fi_reject the
// greeting holds only that call's data.
func (h *host) request(ctx context.Context, hello greeting.Greeting) (p *fabric.Peer, g greeting.Greeting, err error) {
	if p, err = h.Connect(ctx, hello.To.String(), hello.Marshal()); err != nil {
		return nil, g, err
	}
	answer := make([]byte, h.limits.MaxHello)
	m, err := h.Recv(ctx, fabric.Match{From: p, Tag: tagAccepted, Ignore: tagAccepted ^ tagRejected}, answer)
	switch {
	case errors.Is(err, fabric.ErrPeerClosed):
		err = fi.Errorf(fi.ErrConnRefused, "connect %v: the listener closed the request without an answer", hello.To)
	case err != nil:
	case m.Tag == tagRejected:
		g.Data = answer[:min(m.Len, fi.MaxCMData)]
		err = fi.Errorf(fi.ErrConnRefused, "connect %v: the listener called fi_reject", hello.To)
	default:
		if g, err = greeting.Parse(answer[:m.Len], true); err == nil {
			return p, g, nil
		}
		g.Data = nil
	}
	go p.Close()
	return nil, g, err
}

func (e *Endpoint) Accept(data []byte) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if err := e.begin(true, data); err != nil {
		return err
	}
	r := e.request
	e.started = true
	if !r.firstToAnswer() || r.peer.Send(context.Background(), tagAccepted, e.greeting(r.From, data).Marshal()) != nil {
		err := fi.Errorf(fi.ErrConnAborted, "the request from %v has been rejected, or its dialer has left", r.From)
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
