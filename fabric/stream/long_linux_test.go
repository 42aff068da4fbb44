package stream_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
)

// onEachPath runs f where bulk goes by TCP, by UDP and through shared memory.
func onEachPath(t *testing.T, f func(*testing.T, *rig)) {
	for name, cfg := range map[string]fabric.Config{
		"tcp": {Backend: "auto", Options: map[string]string{"shm": "off"}}, "udp": {}, "shm": {Backend: "shm"},
	} {
		t.Run(name, func(t *testing.T) { f(t, loopback(t, cfg)) })
	}
	eventually(t, "every buffer is free", func() bool { return stream.Buffered() == 0 })
}

func noiseBytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = noise(seed).Read(b)
	return b
}

// writeAndSpoil writes from a buffer that it overwrites at once, as its caller may.
func writeAndSpoil(w io.Writer, p []byte) (int, error) {
	p = bytes.Clone(p)
	defer clear(p)
	return w.Write(p)
}

func TestLongWritesSurviveTimeoutsAndPauses(t *testing.T) {
	want := noiseBytes(3, 24<<20)
	onEachPath(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		stutter := func(seed byte, buf []byte, deadline func(time.Time) error, move func([]byte) (int, error)) error {
			random := rand.New(noise(seed))
			for end := time.Now().Add(hangTimeout); len(buf) > 0; {
				if random.IntN(128) == 0 {
					time.Sleep(15 * time.Millisecond)
				}
				_ = deadline(time.Now().Add(time.Duration(random.Int64N(1 << (14 + random.IntN(11))))))
				n, err := move(buf[:min(len(buf), 1+random.IntN(1<<(10+random.IntN(13))))])
				if buf = buf[n:]; err != nil && (!errors.Is(err, os.ErrDeadlineExceeded) || time.Now().After(end)) {
					return err
				}
			}
			return deadline(time.Now().Add(hangTimeout))
		}
		wait := start(t, func() error {
			return errors.Join(stutter(0, want, a.SetWriteDeadline, func(p []byte) (int, error) { return writeAndSpoil(a, p) }), a.CloseWrite())
		})
		got := make([]byte, len(want))
		must(t, stutter(1, got, b.SetReadDeadline, b.Read))
		wait()
		if rest, err := io.ReadAll(b); err != nil || len(rest) > 0 || !bytes.Equal(got, want) {
			t.Fatalf("intact: %v; then %d bytes and %v", bytes.Equal(got, want), len(rest), err)
		}
		if path := t.Name()[len(t.Name())-3:]; a.Path().Bulk != path || (r.client.Stats().SentTCP > 0) != (path == "tcp") {
			t.Errorf("the path is %v", a.Path())
		}
	})
}

// Both write before either reads, and one is gone by then.
func TestLongWritesRunAheadAndOutlastTheirWriter(t *testing.T) {
	want := noiseBytes(4, 5<<20)
	onEachPath(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		for _, c := range []*stream.Conn{a, b} {
			for _, part := range [][]byte{want[:10], want[10 : 3<<20], want[3<<20:][:10], want[3<<20+10:]} {
				_, err := writeAndSpoil(c, part)
				must(t, err)
			}
			must(t, c.CloseWrite())
		}
		for _, c := range []*stream.Conn{a, b} {
			if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, want) {
				t.Fatalf("read %d bytes, %v", len(got), err)
			}
			must(t, errors.Join(c.Close(), r.client.Close()))
		}
	})
}

func TestALongWriteCutShortIsNoEOF(t *testing.T) {
	want := noiseBytes(5, 4<<20)
	onEachPath(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		_, err := a.Write(want)
		must(t, errors.Join(err, a.CloseWrite()))
		must(t, r.client.Close())
		if got, err := io.ReadAll(b); !bytes.HasPrefix(want, got) || !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("read %d bytes, %v", len(got), err)
		}
		if a.Close() == nil {
			t.Error("Close does not tell that bytes were lost")
		}
	})
}

func TestAnIdleWriterKeepsNoBuffers(t *testing.T) {
	a, b := loopback(t, fabric.Config{}).pair(t)
	buf := make([]byte, 4<<20)
	_, err := a.Write(buf)
	must(t, err)
	_, err = io.ReadFull(b, buf)
	must(t, err)
	eventually(t, "every buffer is free", func() bool { return stream.Buffered() == 0 })
}

func TestALongWriteTellsThatThePeerHasGone(t *testing.T) {
	for _, waiting := range []int{0, 40} { // the latter is more than one Poll takes
		a, b := loopback(t, fabric.Config{}).pair(t)
		a.StopReaping()
		buf := make([]byte, 128<<10)
		for range 1 + waiting {
			_, err := a.Write(buf)
			must(t, err)
		}
		must(t, b.Close())
		a.AwaitEnd()
		a.ForgetStall()
		if n, err := a.Write(buf); n != 0 || !errors.Is(err, fabric.ErrPeerClosed) {
			t.Errorf("behind %d pieces: wrote %d bytes, %v", 1+waiting, n, err)
		}
	}
}

// A receive can fail for the peer's leaving before Peer.Err tells of it.
func TestAPieceThatFailsAsItsWriterLeavesIsReadAgain(t *testing.T) {
	for _, cause := range []error{fabric.ErrPeerClosed, fabric.ErrPeerLost} {
		a, b := loopback(t, fabric.Config{}).pair(t)
		b.FailPiece(cause)
		_, err := a.Write([]byte("again"))
		must(t, errors.Join(err, a.CloseWrite()))
		if got, err := io.ReadAll(b); err != nil || string(got) != "again" {
			t.Errorf("read %q, %v", got, err)
		}
	}
}

func TestADroppedReaderKeepsNoBuffers(t *testing.T) {
	a, b, _, err := loopback(t, fabric.Config{}).pipe()
	must(t, err)
	_, err = a.Write(make([]byte, 1<<20))
	must(t, err)
	_, err = b.Read(make([]byte, 1))
	must(t, errors.Join(err, a.Close()))
	eventually(t, "every buffer is free", func() bool {
		runtime.GC()
		return stream.Buffered() == 0
	})
}
