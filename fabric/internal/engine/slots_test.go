package engine

import (
	"testing"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// fullConn refuses data while it is full.
type fullConn struct {
	transport.DataConn
	full bool
}

func (c *fullConn) SendData(head, data []byte, owner any, coming int) bool {
	return !c.full && c.DataConn.SendData(head, data, owner, coming)
}

// The transport has room again when the refusal comes, and has yet to say so.
func TestARefusedWriteSendsNothingInItsSuccessorsSlot(t *testing.T) {
	for _, size := range []int{2 << 10, 100 << 10} {
		inEveryMode(t, func(w *world) {
			a, b := w.open(Config{}), w.open(Config{})
			out, _ := w.connect(a, b)
			_, key := w.share(b, size)
			conn := &fullConn{out.data, true}
			out.data = conn
			stale := region.NewKey(region.Ref{ID: 99}, 1<<20, region.Write)
			refused := post(a, Request{Kind: Write, Peer: out, Key: stale, Buf: make([]byte, 1<<20)})
			for range maxSlots - 1 {
				post(a, Request{Kind: FetchAdd, Peer: out, Key: key})
			}
			next := post(a, Request{Kind: Write, Peer: out, Key: key, Buf: make([]byte, size)})
			conn.full = false
			w.run()
			w.finished(refused, region.ErrBadKey)
			w.finished(next, nil)
		}, lending)
	}
}
