package bulk

import (
	"bytes"
	"context"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

func TestMain(m *testing.M) {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(8)
	}
	multiproc.Main(m, 6)
}

const (
	kib, mib = multiproc.KiB, multiproc.MiB
	address  = "127.0.0.1:7000"
	// hangTimeout bounds every wait. Only a failing test spends it.
	hangTimeout = 20 * time.Second
	// long gives each of four subflows more than one chunk, and midChunk lies inside the second.
	long, midChunk = 2 * mib, 300 * kib
)

var (
	secret  = []byte("the bulk tests' own secret")
	content = sync.OnceValue(func() []byte { return multiproc.Pattern(1, 8*long) })
)

type options = map[string]string

// An end is one side of a session.
type end struct {
	*fabric.Endpoint
	peer  *fabric.Peer
	other *end
	// out is the direction of what it sends.
	out int
}

type session struct {
	*testing.T
	ctx              context.Context
	dialer, listener *end
	ends             map[string]*end
	// shift makes the content of each transfer differ.
	shift int
}

func open(t *testing.T, n *lab.Namespace, cfg fabric.Config) (e *fabric.Endpoint) {
	t.Helper()
	cfg.PeerTimeout, cfg.Options = hangTimeout, maps.Collect(maps.All(cfg.Options))
	cfg.Options["shm"] = "off"
	labtest.Must(t, n.Do(func() (err error) {
		e, err = fabric.Open(cfg)
		return err
	}))
	t.Cleanup(func() { _ = e.Close() }) // the other may have closed first
	return e
}

func connect(t *testing.T, from, to *fabric.Endpoint, addr string) *session {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	t.Cleanup(cancel)
	s := &session{T: t, ctx: ctx, dialer: &end{Endpoint: from, out: toListener}, listener: &end{Endpoint: to, out: toDialer}}
	s.dialer.other, s.listener.other, s.ends = s.listener, s.dialer, map[string]*end{"dialer": s.dialer, "listener": s.listener}
	var err error
	s.dialer.peer, err = from.Connect(ctx, addr, nil)
	labtest.Must(t, err)
	s.listener.peer, err = to.Accept(ctx)
	labtest.Must(t, err)
	return s
}

// onLoopback connects two new endpoints in n.
func onLoopback(t *testing.T, n *lab.Namespace, secret []byte) *session {
	t.Helper()
	listener := open(t, n, fabric.Config{Listen: address, Secret: secret, Options: options{"tcp_listen": "on"}})
	return connect(t, open(t, n, fabric.Config{Secret: secret}), listener, address)
}

// relayed returns a session whose bulk goes by TCP, through a relay.
func relayed(t *testing.T, secret []byte) (*session, *relay) {
	t.Helper()
	t.Parallel()
	n := labtest.Namespace(t, "host")
	r := newRelay(t, n)
	s := onLoopback(t, n, secret)
	s.useTCP()
	return s, r
}

func drop(t *testing.T, n *lab.Namespace, rule string) (mend func()) {
	t.Helper()
	labtest.Run(t, n, "nft", "table inet cut { chain in { type filter hook input priority 0; "+rule+"; }; }")
	return func() { labtest.Run(t, n, "nft", "delete table inet cut") }
}

func (s *session) eventually(what string, holds func() bool) {
	s.Helper()
	for ; !holds(); time.Sleep(2 * time.Millisecond) {
		if s.ctx.Err() != nil {
			s.Fatalf("waiting until %s; %s", what, s.describe())
		}
	}
}

func (s *session) describe() string {
	return "the dialer has " + s.dialer.peer.Path().String() + ", and the listener " + s.listener.peer.Path().String()
}

func (s *session) await(struck <-chan struct{}) {
	s.Helper()
	select {
	case <-struck:
	case <-s.ctx.Done():
		s.Fatalf("the fault never happened; %s", s.describe())
	}
}

// useTCP moves long data until both sides say that it goes by TCP, and it has.
func (s *session) useTCP() {
	s.Helper()
	s.eventually("bulk goes by TCP", func() bool {
		before := s.listener.peer.Stats().ReceivedTCP
		s.start(s.dialer, fabric.OpWrite, 256*kib, 0).succeeds()
		return s.listener.peer.Stats().ReceivedTCP > before && s.dialer.tells("tcp") && s.listener.tells("tcp")
	})
}

// tells reports whether e's bulk goes that way, for one of these reasons, or else for none that has to do with TCP.
func (e *end) tells(bulk string, reasons ...string) bool {
	path := e.peer.Path()
	if len(reasons) == 0 {
		return path.Bulk == bulk && !strings.Contains(path.Why, "bulk goes") && !strings.Contains(path.Why, "rail")
	}
	return path.Bulk == bulk && slices.ContainsFunc(reasons, func(words string) bool { return strings.Contains(path.Why, words) })
}

var kinds = map[string]fabric.OpKind{"send": fabric.OpSend, "write": fabric.OpWrite, "read": fabric.OpRead}

// inEveryWay runs test for each kind of transfer from each side.
func inEveryWay(t *testing.T, test func(t *testing.T, from string, kind fabric.OpKind)) {
	t.Parallel()
	for _, from := range []string{"dialer", "listener"} {
		for name, kind := range kinds {
			t.Run(from+"-"+name, func(t *testing.T) { test(t, from, kind) })
		}
	}
}

// flow is the direction of the data of e's operation.
func (e *end) flow(kind fabric.OpKind) int {
	if kind == fabric.OpRead {
		return e.other.out
	}
	return e.out
}

// A transfer is one operation, with its region or its receive at the other end.
type transfer struct {
	*session
	queue, receives     *fabric.Queue
	region              *rma.Region
	local, remote, want []byte
}

func inPieces(op fabric.Op, size int) fabric.Op {
	if size > 0 {
		for piece := range slices.Chunk(op.Buf, size) {
			op.Pieces = append(op.Pieces, fabric.Piece{Buf: piece, Key: op.Key, Offset: int64(len(op.Pieces) * size)})
		}
		op.Buf = nil
	}
	return op
}

// start begins a transfer, in pieces of the given size unless that is zero.
func (s *session) start(from *end, kind fabric.OpKind, size, piece int) *transfer {
	s.Helper()
	s.shift++
	x := &transfer{session: s, queue: from.NewQueue(), local: make([]byte, size), remote: make([]byte, size), want: content()[s.shift:][:size]}
	op := fabric.Op{Kind: kind, Peer: from.peer, Buf: x.local}
	if kind == fabric.OpRead {
		copy(x.remote, x.want)
	} else {
		copy(x.local, x.want)
	}
	if kind == fabric.OpSend {
		x.receives = from.other.NewQueue()
		x.receives.Post(inPieces(fabric.Op{Kind: fabric.OpRecv, Buf: x.remote}, piece))
	} else {
		var err error
		x.region, err = from.other.Register(x.remote, rma.Read|rma.Write)
		labtest.Must(s, err)
		op.Key = x.region.Key()
	}
	x.queue.Post(inPieces(op, piece))
	return x
}

func (s *session) outcome(q *fabric.Queue) error {
	s.Helper()
	var done [1]fabric.Completion
	if _, err := q.Wait(s.ctx, done[:]); err != nil {
		s.Fatalf("%v; %s", err, s.describe())
	}
	return done[0].Err
}

func (x *transfer) succeeds() {
	x.Helper()
	if labtest.Must(x, x.outcome(x.queue)); x.receives != nil {
		labtest.Must(x, x.outcome(x.receives))
	} else {
		labtest.Must(x, x.region.Close())
	}
	if !bytes.Equal(x.local, x.want) || !bytes.Equal(x.remote, x.want) {
		x.Fatal("a transfer has moved the wrong bytes")
	}
}

// everyTransfer does each kind from each side at once, whole or in pieces.
func (s *session) everyTransfer(size, piece int) {
	s.Helper()
	var all []*transfer
	for _, from := range s.ends {
		for _, kind := range kinds {
			all = append(all, s.start(from, kind, size, piece))
		}
	}
	for _, x := range all {
		x.succeeds()
	}
}
