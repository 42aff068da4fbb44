package stream_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func noise(seed byte) *rand.ChaCha8 { return rand.NewChaCha8([32]byte{seed}) }

func TestConn(t *testing.T) { nettest.TestConn(t, loopback(t, fabric.Config{}).pipe) }

func TestConnInSharedMemory(t *testing.T) {
	nettest.TestConn(t, loopback(t, fabric.Config{Backend: "shm"}).pipe)
}

// bridged is a rig whose server is the network's first host.
func bridged(t *testing.T) (*lab.Network, *rig) {
	nw := labtest.Bridged(t, 2, lab.LinkOptions{})
	labtest.Segment(t, nw)
	var eps [2]*fabric.Endpoint
	for i, h := range nw.Hosts {
		must(t, h.Do(func() (err error) {
			eps[i], err = fabric.Open(fabric.Config{Backend: "udp", Listen: h.IPv4.String(), PeerTimeout: hangTimeout})
			return err
		}))
		t.Cleanup(func() { _ = eps[i].Close() })
	}
	return nw, listen(t, eps[0], eps[1])
}

func TestConnUnderFaults(t *testing.T) {
	nw, r := bridged(t)
	faults := labtest.Impair(t, nw, labtest.Faults{Loss: 0.05, Duplicate: 0.02, Reorder: 0.02})
	nettest.TestConn(t, r.pipe)
	faults.Check()
}

// net/http cancels a request by closing its connection, on the caller's goroutine.
func TestCancellingARequestDoesNotWaitForASilentServer(t *testing.T) {
	nw, r := bridged(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://example.com/", nil)
	must(t, err)
	returned := make(chan error, 1)
	go func() {
		resp, err := (&http.Transport{DialContext: r.dial}).RoundTrip(req)
		if err == nil {
			err = resp.Body.Close()
		}
		returned <- err
	}()
	server, err := r.listener.Accept()
	must(t, err)
	defer server.Close()
	_, err = http.ReadRequest(bufio.NewReader(server))
	must(t, err)

	defer labtest.Cut(t, nw, nw.Hosts[0])()
	cancel()
	select {
	case err := <-returned:
		if !errors.Is(err, context.Canceled) {
			t.Errorf("the request ended with %v", err)
		}
	case <-time.After(hangTimeout / 4):
		t.Error("the cancelled request waits for PeerTimeout")
	}
}

func TestACloseThatInterruptsReadStillEndsTheStream(t *testing.T) {
	r := loopback(t, fabric.Config{})
	a, b := r.pair(t)
	wait := start(t, func() error {
		if _, err := a.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
			return fmt.Errorf("the Read ended with %w", err)
		}
		return nil
	})
	want := bytes.Repeat([]byte("x"), 1000)
	for i := range want {
		_, err := a.Write(want[i : i+1])
		must(t, err)
	}
	time.Sleep(10 * time.Millisecond) // for the Read to begin; the test holds either way
	must(t, a.Close())
	must(t, r.client.Close())
	wait()
	if got, err := io.ReadAll(b); err != nil || !bytes.Equal(got, want) {
		t.Errorf("read %d bytes, %v", len(got), err)
	}
}

func TestLongCopyArrivesIntact(t *testing.T) {
	size := int64(1 << 30)
	if testing.Short() {
		size = 16 << 20
	}
	a, b := loopback(t, fabric.Config{}).pair(t)
	sent, got := crc32.NewIEEE(), crc32.NewIEEE()
	wait := start(t, func() error {
		_, err := io.Copy(io.MultiWriter(a, sent), io.LimitReader(noise(1), size))
		return errors.Join(err, a.Close())
	})
	n, err := io.Copy(got, b)
	must(t, err)
	wait()
	if n != size || got.Sum32() != sent.Sum32() {
		t.Fatalf("got %d bytes with sum %x, want %d with %x", n, got.Sum32(), size, sent.Sum32())
	}
}

func TestHalfClose(t *testing.T) {
	a, b := loopback(t, fabric.Config{}).pair(t)
	// Nobody reads meanwhile: a writer can run ahead.
	request := bytes.Repeat([]byte("ask "), 32<<10)
	_, err := a.Write(request)
	must(t, err)
	must(t, a.CloseWrite())
	must(t, a.CloseWrite())
	if _, err := a.Write([]byte("more")); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Write after CloseWrite: %v", err)
	}
	if got, err := io.ReadAll(b); err != nil || !bytes.Equal(got, request) {
		t.Fatalf("read %d bytes, %v", len(got), err)
	}
	_, err = b.Write([]byte("answer"))
	must(t, err)
	must(t, b.Close())
	if got, err := io.ReadAll(a); err != nil || string(got) != "answer" {
		t.Fatalf("read %q, %v", got, err)
	}
}

// fill writes until the other side has no room, and returns how much that took.
func fill(t *testing.T, c net.Conn, size, limit int) (total int) {
	t.Helper()
	for buf := make([]byte, size); total <= limit; {
		must(t, c.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
		n, err := c.Write(buf)
		if total += n; errors.Is(err, os.ErrDeadlineExceeded) {
			return total
		}
		must(t, err)
	}
	t.Fatalf("wrote %d bytes that nobody read", total)
	return 0
}

func TestAStalledReaderHoldsBackOnlyItsWriter(t *testing.T) {
	for _, size := range []int{100, 1 << 20} {
		r := loopback(t, fabric.Config{})
		a, b := r.pair(t)
		total := fill(t, a, size, 9<<20)

		c, d := r.pair(t)
		_, err := c.Write([]byte("x"))
		must(t, err)
		_, err = d.Read(make([]byte, 1))
		must(t, err)

		must(t, a.Close()) // does not wait for the reader
		if n, err := io.Copy(io.Discard, b); err != nil || n != int64(total) {
			t.Fatalf("read %d of %d bytes, %v", n, total, err)
		}
	}
}

func TestTimeoutsLoseAndRepeatNothing(t *testing.T) {
	// The small budget keeps the reader full, where a cancelled send can end in doubt.
	a, b := loopback(t, fabric.Config{Budget: 1 << 20}).pair(t)
	want := make([]byte, 6<<20)
	_, _ = noise(2).Read(want)
	timeouts := [2]int{}
	// stutter moves buf in steps of any size, under deadlines that often pass.
	stutter := func(side int, buf []byte, deadline func(time.Time) error, move func([]byte) (int, error)) error {
		random := rand.New(noise(byte(side)))
		for end := time.Now().Add(5 * hangTimeout); len(buf) > 0; {
			_ = deadline(time.Now().Add(time.Duration(random.Int64N(1 << random.IntN(21)))))
			n, err := move(buf[:min(len(buf), 1+random.IntN(1<<random.IntN(18)))])
			if buf = buf[n:]; errors.Is(err, os.ErrDeadlineExceeded) && time.Now().Before(end) {
				timeouts[side]++
			} else if err != nil {
				return err
			}
		}
		return nil
	}
	wait := start(t, func() error { return stutter(0, want, a.SetWriteDeadline, a.Write) })
	got := make([]byte, len(want))
	must(t, stutter(1, got, b.SetReadDeadline, b.Read))
	wait()
	if !bytes.Equal(got, want) || timeouts[0] == 0 || timeouts[1] == 0 {
		t.Fatalf("intact: %v, after %v timeouts", bytes.Equal(got, want), timeouts)
	}
}

func TestABurstOfSmallWritesIsCoalesced(t *testing.T) {
	const writes = 20000
	r := loopback(t, fabric.Config{})
	a, b := r.pair(t)
	var want []byte
	for i := range writes {
		want = fmt.Appendf(want, "%7d\n", i)
	}
	for line := range bytes.Lines(want) {
		_, err := a.Write(line)
		must(t, err)
	}
	// No further call pushes the last ones out. A Read of this size takes one piece.
	var got []byte
	pieces := 0
	for buf := make([]byte, 16<<10); len(got) < len(want); pieces++ {
		n, err := b.Read(buf)
		must(t, err)
		got = append(got, buf[:n]...)
	}
	if !bytes.Equal(got, want) || pieces > writes/2 {
		t.Fatalf("intact: %v, with %d writes in %d pieces", bytes.Equal(got, want), writes, pieces)
	}
}

func TestEchoDoesNotAllocate(t *testing.T) {
	if testing.Short() {
		t.Skip("the race detector, which runs the short tests, makes pools allocate")
	}
	a, b := loopback(t, fabric.Config{}).pair(t)
	buf := make([]byte, 64)
	pass := func(from, to net.Conn) {
		_ = to.SetReadDeadline(time.Now().Add(hangTimeout))
		_, err := from.Write(buf)
		if err == nil {
			_, err = io.ReadFull(to, buf)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if n := testing.AllocsPerRun(1000, func() { pass(a, b); pass(b, a) }); n != 0 {
		t.Fatalf("%v allocations an echo", n)
	}
}

func TestAStreamCutShortIsNoEOF(t *testing.T) {
	r := loopback(t, fabric.Config{})
	a, b := r.pair(t)
	_, err := a.Write([]byte("half"))
	must(t, err)
	must(t, r.client.Close())
	if got, err := io.ReadAll(b); string(got) != "half" || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("read %q, %v", got, err)
	}
	if _, err := b.Write([]byte("x")); !errors.Is(err, fabric.ErrPeerClosed) {
		t.Errorf("Write to a closed endpoint: %v", err)
	}
	if _, err := a.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Read on a closed endpoint: %v", err)
	}
}

// TestFormat speaks the stream's format by hand.
func TestFormat(t *testing.T) {
	type piece struct {
		tag  uint64
		text string
	}
	long := strings.Repeat("x", 1<<20)
	for _, c := range []struct {
		pieces []piece
		want   string
		broken bool
	}{
		{[]piece{{0, "ab"}, {2, "c"}, {3 | 1<<63, ""}}, "abc", false},
		{[]piece{{0, "ab"}, {0, "ab"}, {0, "a"}, {1, "bc"}, {2 | 1<<63, "cd"}}, "abcd", false},
		{[]piece{{0, "ab"}, {3, "d"}}, "ab", true},
		{[]piece{{0, string(make([]byte, 16<<10+1))}}, "", true},
		{[]piece{{1 << 62, ""}, {1 << 62, long}, {1<<20 | 1<<63, "z"}}, long + "z", false},
		{[]piece{{1 << 62, "a"}, {2 | 1<<62 | 1<<63, "x"}, {1 | 1<<62, "b"}, {2 | 1<<63, "c"}}, "abc", false},
		{[]piece{{1 << 62, "a"}, {2, "c"}}, "a", true},
		{[]piece{{1 << 62, ""}, {1 << 62, long + "z"}}, "", true},
	} {
		r := loopback(t, fabric.Config{})
		peer, err := r.client.Connect(t.Context(), r.listener.Addr().String(), []byte("xfab stream 2"))
		must(t, err)
		conn, err := r.listener.Accept()
		must(t, err)
		wait := start(t, func() (err error) {
			for _, p := range c.pieces {
				err = errors.Join(err, peer.Send(t.Context(), p.tag, []byte(p.text)))
			}
			return err
		})
		if got, err := io.ReadAll(conn); string(got) != c.want || (err != nil) != c.broken {
			t.Errorf("read %.40q, %v; want %.40q", got, err, c.want)
		}
		wait()
		_, err = conn.Write([]byte("hi"))
		must(t, errors.Join(err, conn.(*stream.Conn).CloseWrite()))
		for _, want := range []piece{{0, "hi"}, {2 | 1<<63, ""}} {
			buf := make([]byte, 8)
			m, err := r.client.Recv(t.Context(), fabric.Match{Ignore: fabric.AnyTag}, buf)
			if got := (piece{m.Tag, string(buf[:m.Len])}); err != nil || got != want {
				t.Errorf("got %v, %v; want %v", got, err, want)
			}
		}
		must(t, conn.Close())
	}
}
