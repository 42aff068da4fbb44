package bulk

import (
	"bytes"
	"errors"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestStrangersGetNothing(t *testing.T) {
	t.Parallel()
	n := labtest.Namespace(t, "host")
	r := newRelay(t, n)
	s := onLoopback(t, n, secret)
	s.useTCP()
	struck := r.plan(reset, toListener, 0)
	s.start(s.dialer, fabric.OpWrite, midChunk, 0).succeeds()
	s.await(struck)
	s.useTCP()
	r.mu.Lock()
	used, live := r.hellos[0], r.hellos[len(r.hellos)-1]
	r.mu.Unlock()

	knock := func(hellos ...[]byte) (conns []net.Conn) {
		labtest.Must(t, n.Do(func() error {
			for _, hello := range hellos {
				c, err := direct.Dial("tcp", address)
				if err != nil {
					return err
				}
				t.Cleanup(func() { c.Close() })
				conns = append(conns, c)
				if _, err = c.Write(hello); err != nil {
					return err
				}
			}
			return nil
		}))
		return conns
	}
	turnedAway := func(what string, conns []net.Conn) {
		t.Helper()
		for i, c := range conns {
			labtest.Must(t, c.SetDeadline(time.Now().Add(hangTimeout/2)))
			if got, err := c.Read(make([]byte, 1)); got > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("of %s, number %d was not turned away: %d bytes came, and %v", what, i, got, err)
			}
		}
	}
	turnedAway("other protocols", knock(bytes.Repeat([]byte("GET / HTTP/1.1\r\n"), 5)))
	turnedAway("the replayed hellos", knock(live, used))
	var wrong [][]byte
	for at := range used {
		wrong = append(wrong, slices.Clone(used))
		wrong[at][at] ^= 0x40
	}
	turnedAway("the hellos with a wrong byte", knock(wrong...))

	// The limit is 256. Some say nothing, some too little, and some ask for a session and go no further.
	const silent, kept = 300, 256
	before := s.listener.Stats().Drops["tcp_stranger"]
	openings := [][]byte{nil, used[:10], append([]byte("xfab\x02\x01"), make([]byte, 30)...)}
	turnedAway("the oldest silent connections", knock(slices.Repeat(openings, silent/len(openings))...)[:silent-kept])
	if got := s.listener.Stats().Drops["tcp_stranger"] - before; got != silent-kept {
		t.Errorf("%d strangers were dropped, want %d", got, silent-kept)
	}
	s.everyTransfer(midChunk, 0)
	connect(t, open(t, n, fabric.Config{Secret: secret}), s.listener.Endpoint, address).useTCP()
}
