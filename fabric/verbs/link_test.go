//go:build verbs && linux && cgo

package verbs

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// end is a device with one link, and that link's events.
type end struct {
	rdma.LinkEvents
	d                      *device
	l                      *link
	connected, done, alive bool
	failure                error
}

func (e *end) Connected()          { e.connected = true }
func (e *end) Alive()              { e.alive = true }
func (e *end) Writable()           {}
func (e *end) Done(*rdma.Transfer) { e.done = true }
func (e *end) Failed(why error)    { e.failure = why; e.l.Close() }

func newPoller(t *testing.T) *poller.Set {
	s, err := poller.New()
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, s.Close()) })
	return s
}

func openEnd(t *testing.T, timeout time.Duration) *end {
	needDevice(t)
	e := new(end)
	d, err := open(transport.Config{Budget: 1 << 20, PeerTimeout: timeout, Poller: newPoller(t)}, rdma.NewWorker(func() {}), func(l rdma.Link) rdma.LinkEvents {
		e.l = l.(*link)
		return e
	})
	labtest.Must(t, err)
	e.d = d.(*device)
	t.Cleanup(func() {
		if e.l != nil && !e.l.closed {
			e.l.Close()
		}
		labtest.Must(t, d.Close())
	})
	return e
}

// pollUntil drives both ends until done, or until the dialer's link fails.
func pollUntil(t *testing.T, dialer, listener *end, done *bool) {
	for start := time.Now(); !*done && dialer.failure == nil; time.Sleep(time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("nothing happened")
		}
		for _, e := range []*end{dialer, listener} {
			e.d.Poll(mono.Now())
			e.d.Flush()
		}
	}
}

func linkEnds(t *testing.T, dialer, listener *end) {
	l, err := dialer.d.Dial(listener.d.addr, dialer)
	labtest.Must(t, err)
	dialer.l = l.(*link)
	pollUntil(t, dialer, listener, &dialer.connected)
	labtest.Must(t, dialer.failure)
}

func TestBothDevicesRetryForTheShorterTimeout(t *testing.T) {
	for _, timeouts := range [][2]time.Duration{{time.Hour, time.Minute}, {time.Minute, time.Hour}} {
		dialer, listener := openEnd(t, timeouts[0]), openEnd(t, timeouts[1])
		linkEnds(t, dialer, listener)
		if want := ackExponent(time.Minute); dialer.l.exponent != want || listener.l.exponent != want {
			t.Errorf("%v: the exponents are %d and %d, want %d", timeouts, dialer.l.exponent, listener.l.exponent, want)
		}
	}
}

func TestProbeTellsBothSides(t *testing.T) {
	dialer, listener := openEnd(t, time.Minute), openEnd(t, time.Minute)
	linkEnds(t, dialer, listener)
	dialer.l.Probe()
	pollUntil(t, dialer, listener, &dialer.alive)
	if !dialer.alive || !listener.alive || len(dialer.d.probes) > 0 {
		t.Errorf("alive: %v and %v; %d probes are left", dialer.alive, listener.alive, len(dialer.d.probes))
	}
}

// Only an admitted peer is granted anything.
func TestDeviceKeyIsUselessBeforeAGrant(t *testing.T) {
	for _, granted := range []bool{false, true} {
		dialer, listener := openEnd(t, time.Minute), openEnd(t, time.Minute)
		r := &region.Region{Bytes: make([]byte, 8), Access: region.Write}
		var err error
		r.Device, err = listener.d.Pin(r.Bytes, r.Access)
		labtest.Must(t, err)
		linkEnds(t, dialer, listener)
		if granted {
			listener.l.Grant(r, func(_ rdma.Grant, err error) { labtest.Must(t, err) })
		}
		p := r.Device.(regionPins)[0]
		_, err = dialer.l.Post(&rdma.Transfer{Verb: transport.Write, Addr: p.start, Key: uint64(p.memory.RemoteKey), Buf: []byte{1}})
		labtest.Must(t, err)
		pollUntil(t, dialer, listener, &dialer.done)
		listener.d.Unpin(r.Device)
		if placed := r.Bytes[0] == 1; placed != granted {
			t.Errorf("granted is %v, and placed %v (%v)", granted, placed, dialer.failure)
		}
	}
}
