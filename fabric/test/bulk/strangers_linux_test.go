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

	knock := func(hello []byte) net.Conn {
		c, err := dialDirectly(n)
		labtest.Must(t, err)
		t.Cleanup(func() { c.Close() })
		labtest.Must(t, c.SetDeadline(time.Now().Add(hangTimeout/2)))
		_, err = c.Write(hello)
		labtest.Must(t, err)
		return c
	}
	closedUnanswered := func(c net.Conn, what string) {
		t.Helper()
		if got, err := c.Read(make([]byte, 1)); got > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("%s was not turned away: %d bytes came, and %v", what, got, err)
		}
	}
	closedUnanswered(knock(bytes.Repeat([]byte("GET / HTTP/1.1\r\n"), 5)), "another protocol")
	closedUnanswered(knock(live), "the hello of a live subflow")
	closedUnanswered(knock(used), "the hello of a past subflow")
	for at := range used {
		wrong := slices.Clone(used)
		wrong[at] ^= 0x40
		closedUnanswered(knock(wrong), "a hello with a wrong byte")
	}

	// The limit is 256. Some say nothing, some too little, and some ask for a session and go no further.
	const silent, kept = 300, 256
	before := s.listener.Stats().Drops["tcp_stranger"]
	openings := [][]byte{nil, used[:10], append([]byte("xfab\x02\x01"), make([]byte, 30)...)}
	var conns []net.Conn
	for i := range silent {
		conns = append(conns, knock(openings[i%len(openings)]))
	}
	for _, c := range conns[:silent-kept] {
		closedUnanswered(c, "an old silent connection")
	}
	if got := s.listener.Stats().Drops["tcp_stranger"] - before; got != silent-kept {
		t.Errorf("%d strangers were dropped, want %d", got, silent-kept)
	}
	s.everyTransfer(midChunk, 0)
	connect(t, open(t, n, fabric.Config{Secret: secret}), s.listener.Endpoint, address).useTCP()
}
