package engine

import (
	"net/netip"
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// mode is which of the optional interfaces a world's connections have.
type mode uint8

const (
	offloading mode = iota // RMAConn
	plain                  // neither
	lending                // DataConn
)

// wiring is how a world's transports differ from memnet.
type wiring struct {
	mode mode
	cut  int // if not zero, the most bytes in one Received

	sends    int
	lent     []*lentData      // by the number that goes in its place
	accepted transport.Events // the latest
}

// lentData is read only when it arrives, which is as late as a DataConn may.
type lentData struct {
	data  []byte
	owner any
	from  *testConn
	cause region.Verdict
}

// inEveryMode runs test with a new world of each mode given, or of all.
func inEveryMode(t *testing.T, test func(*world), modes ...mode) {
	if modes == nil {
		modes = []mode{offloading, plain, lending}
	}
	for _, m := range modes {
		t.Run([]string{"offloading", "plain", "lending"}[m], func(t *testing.T) {
			w := newWorld(t)
			w.mode = m
			test(w)
		})
	}
}

type testDevice struct {
	transport.Transport
	*wiring
}

func (w *world) openDevice(cfg transport.Config) (transport.Transport, error) {
	if accept := cfg.Accept; accept != nil {
		cfg.Accept = func(c transport.Conn) transport.Events {
			w.accepted = accept(w.dress(c))
			return testEvents{w.accepted, &w.wiring}
		}
	}
	device, err := w.net.Open(cfg)
	return testDevice{device, &w.wiring}, err
}

func (d testDevice) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	c, err := d.Transport.Dial(to, testEvents{ev, d.wiring})
	return d.dress(c), err
}

func (w *wiring) dress(c transport.Conn) transport.Conn {
	switch conn := (&testConn{c, w}); w.mode {
	case offloading:
		return struct {
			*testConn
			transport.RMAConn
		}{conn, c.(transport.RMAConn)}
	case lending:
		return lendingConn{conn}
	default:
		return conn
	}
}

// testConn starts each of memnet's messages with the number of its lentData, or zero.
type testConn struct {
	transport.Conn
	*wiring
}

func (c *testConn) Send(head, body []byte) bool {
	c.sends++
	return c.Conn.Send(append(make([]byte, 4), head...), body)
}

type lendingConn struct{ *testConn }

func (c lendingConn) SendData(head, data []byte, owner any, _ int) bool {
	if !c.Conn.Send(append(le.AppendUint32(nil, uint32(len(c.lent)+1)), head...), make([]byte, len(data))) {
		return false
	}
	c.lent = append(c.lent, &lentData{data: data, owner: owner, from: c.testConn})
	return true
}

func (c lendingConn) Revoke(owner any, cause region.Verdict) {
	for _, l := range c.lent {
		if l.from == c.testConn && l.owner == owner {
			l.cause = cause
		}
	}
}

type testEvents struct {
	transport.Events
	*wiring
}

func (ev testEvents) Received(b []byte) int {
	l := new(lentData)
	if number := le.Uint32(b); number > 0 {
		l = ev.lent[number-1]
	}
	if ev.inPieces(b[4 : len(b)-len(l.data)]); l.cause != region.OK {
		ev.Skipped(len(l.data), l.cause)
	} else {
		ev.inPieces(l.data)
	}
	return 0
}

func (ev testEvents) inPieces(b []byte) {
	for ; ev.cut > 0 && len(b) > ev.cut; b = b[ev.cut:] {
		ev.Events.Received(b[:ev.cut])
	}
	if len(b) > 0 {
		ev.Events.Received(b)
	}
}
