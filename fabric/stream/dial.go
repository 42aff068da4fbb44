package stream

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/xfab-io/xfab/fabric"
)

// Dial connects to the listener at addr, "host:port/name" or "host/name". The
// result is a [*Conn], and ctx bounds only the connecting. Errors are those of
// [fabric.Endpoint.Connect].
func Dial(ctx context.Context, ep *fabric.Endpoint, addr string) (net.Conn, error) {
	if _, name, _ := strings.Cut(addr, "/"); strings.TrimSpace(name) == "" {
		err := fmt.Errorf(`%w: %.80q names no listener; write "host:port/name"`, fabric.ErrInvalid, addr)
		return nil, &fabric.OpError{Op: "connect", Err: err}
	}
	// A service of its own keeps the stream's messages from the program's receives.
	private, err := ep.Service("", nil)
	if err != nil {
		return nil, err
	}
	private.CountWithParent()
	release := func() { _ = private.Close() } // its only peer has said what there was to say
	peer, err := private.Connect(ctx, addr, []byte(greeting))
	if err == nil && string(peer.Hello()) != greeting {
		err = fmt.Errorf("%w: that service is no stream listener; open it with stream.Listen", fabric.ErrRefused)
		err = &fabric.OpError{Op: "connect", Addr: peer.Addr(), Err: err}
	}
	if err != nil {
		release()
		return nil, err
	}
	return newConn(private, peer, address(ep.Addr()), release), nil
}

// address is a net.Addr.
type address string

const network = "xfab"

func (address) Network() string  { return network }
func (a address) String() string { return string(a) }
