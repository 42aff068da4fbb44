package sim

import (
	"net/netip"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// testbed is a world for one planned test.
type testbed struct {
	*World
	testing.TB
	secret      string
	peerTimeout time.Duration
	// sent holds every packet since it was last cleared.
	sent []Packet
}

func newTestbed(t testing.TB) *testbed {
	return &testbed{World: NewWorld(1), TB: t, peerTimeout: peerTimeout}
}

func (s *testbed) record() {
	s.sent = nil
	s.Tap = func(p *Packet) bool {
		s.sent = append(s.sent, *p)
		return true
	}
}

func (s *testbed) start(name string) *Process {
	host := s.NewHost()
	host.XDP = name != "udp"
	p, err := host.Start(engine.Config{Listen: true, Transport: transport.Config{Name: name, Secret: []byte(s.secret), PeerTimeout: s.peerTimeout}})
	if err != nil {
		s.Fatal(err)
	}
	return p
}

func (s *testbed) dial(from *Process, to netip.AddrPort) (peer *engine.Peer, err error) {
	from.Do(func() {
		from.Root().Connect([]netip.AddrPort{to}, "", nil, func(p *engine.Peer, e error) { peer, err = p, e })
	})
	if !s.Run(2*peerTimeout, func() bool { return peer != nil || err != nil }) {
		s.Fatal("the dial hangs")
	}
	return peer, err
}

// connect also lets the links and the MTU be proved.
func (s *testbed) connect(from, to *Process) *engine.Peer {
	peer, err := s.dial(from, to.Host.Addr)
	if err != nil {
		s.Fatal(err)
	}
	s.Run(10*time.Millisecond, nil)
	return peer
}

func (s *testbed) expose(p *Process, size int) (region.Key, []byte) {
	const all = region.Read | region.Write | region.Atomic
	r, err := p.Register(make([]byte, (size+7)&^7)[:size], all, nil)
	if err != nil {
		s.Fatal(err)
	}
	return region.NewKey(r.Ref, uint64(size), all), r.Bytes
}

// call is a blocking call.
func (s *testbed) call(p *Process, r engine.Request) *engine.Op {
	over := false
	op := &engine.Op{Request: r, Done: func(*engine.Op) { over = true }}
	p.Do(func() { p.Root().Post(op) })
	if !s.Run(3*max(s.peerTimeout, peerTimeout), func() bool { return over }) {
		s.Fatalf("an operation hangs, waiting for %s", op.Waiting())
	}
	return op
}

// repeat keeps an operation posted, and counts its successes.
func (s *testbed) repeat(p *Process, r engine.Request, count *int) {
	op := &engine.Op{Request: r}
	post := func() { p.Root().Post(op) }
	op.Done = func(*engine.Op) {
		if op.Err != nil {
			s.Fatal(op.Err)
		}
		*count++
		p.Do(post)
	}
	p.Do(post)
}
