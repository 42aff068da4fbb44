package tcp

import (
	"bytes"
	"crypto/cipher"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// flow is a subflow's two ends. Chunk n is full of the byte n.
type flow struct {
	from, to *testSide
	sender   *sender
	// staged counts the bytes that have been spliced.
	sent, staged int
}

func newFlow(t *testing.T) *flow {
	w := &flow{from: newSide(t, false), to: newSide(t, true)}
	f, theirs := w.from.subflow(1)
	theirs, err := unix.Dup(theirs)
	must(t, err)
	other := &subflow{bulk: w.to.bulk, number: 1}
	socket, err := w.to.t.adopt(theirs, other)
	must(t, err)
	other.start(socket)
	other.establish()
	w.sender = &f.out
	return w
}

// send moves so many more chunks, and checks that each arrives.
func (w *flow) send(chunks int) {
	end, in := w.sent+chunks, make([]byte, transport.MaxChunk)
	w.from.fill = func(c *transport.Chunk) bool {
		if w.sent == end {
			return false
		}
		c.Label, c.Length, c.Data = uint64(w.sent), len(in), append(c.Data, bytes.Repeat([]byte{byte(w.sent)}, len(in)))
		w.sent++
		return true
	}
	w.to.place = func(c *transport.Chunk) bool {
		c.Data = append(c.Data, in)
		return true
	}
	w.from.bulk.Retry()
	for turns := 0; w.to.intact < end; turns++ {
		if w.from.t.look(); turns > 1000*chunks {
			w.from.Fatalf("%d of %d chunks have arrived intact", w.to.intact, end)
		}
		if c := w.from.t.NextCopy(longBatch); c != nil {
			if c.Run(); w.sender.staged != nil && c == w.sender {
				w.staged += w.sender.moved
			}
			c.Finish()
		}
		w.to.t.look()
		w.to.copyAll()
	}
	if !bytes.Equal(in, bytes.Repeat([]byte{byte(end - 1)}, len(in))) {
		w.from.Fatal("the last chunk has other bytes")
	}
}

func TestTheRingIsReusedOnlyAsFarAsThePeerHasRead(t *testing.T) {
	const chunks = 3 * stagingSize / transport.MaxChunk
	w := newFlow(t)
	for lap := range 3 {
		w.staged = 0
		if w.send(chunks); w.staged < stagingSize/4 || w.staged > int(stagingLap) {
			t.Fatalf("after %d reports, %d bytes were spliced with no further one", lap, w.staged)
		}
		for _, notice := range w.to.told {
			if !w.from.bulk.Told(notice) {
				t.Fatalf("%x is refused", notice)
			}
		}
		w.to.told = nil
	}
	if w.from.bulk.Close(); w.from.t.stagings != 0 {
		t.Error("the ring outlives its subflow")
	}
}

// watchedCipher calls before with what it is about to seal.
type watchedCipher struct {
	cipher.AEAD
	before func(plain []byte)
}

func (c watchedCipher) Seal(out, nonce, plain, extra []byte) []byte {
	c.before(plain)
	return c.AEAD.Seal(out, nonce, plain, extra)
}

// TCP retransmits from the ring even what the peer has read, if the acknowledgements are lost.
func TestTheRingHoldsNothingInTheClearUnderASecret(t *testing.T) {
	w := newFlow(t)
	s := w.sender
	s.protection.encrypt(sessionKey{})
	w.to.bulk.subflows[0].in.protection.encrypt(sessionKey{})
	s.protection.cipher = watchedCipher{s.protection.cipher, func(plain []byte) {
		if s.staged != nil && bytes.Contains(s.staged[:maxStaged], plain) {
			t.Errorf("the ring holds %d bytes in the clear", len(plain))
		}
	}}
	if w.send(4); w.staged == 0 {
		t.Error("nothing was spliced")
	}
}

// It would kill a C program that has restored the signal's default action.
func TestSplicingToABrokenSocketRaisesNoSIGPIPE(t *testing.T) {
	f, _ := newSide(t, false).subflow(1)
	must(t, unix.Shutdown(f.fd, unix.SHUT_WR))
	g, err := newStaging()
	must(t, err)
	defer g.close()
	raised := make(chan os.Signal, 1)
	signal.Notify(raised, unix.SIGPIPE)
	_, _, errno := g.send(f.fd, g.memory[:minStaged])
	signal.Stop(raised) // waits for those under way
	if errno != unix.EPIPE || len(raised) > 0 {
		t.Errorf("it fails with %q and %d signals", errno, len(raised))
	}
}

func TestBulkGoesOnWhereVmspliceIsForbiddenAndSaysSo(t *testing.T) {
	runtime.LockOSThread() // for good, so that the filter ends with the test
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_VMSPLICE, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	must(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program))); errno != 0 {
		t.Skip("no seccomp:", errno)
	}
	w := newFlow(t)
	w.send(8)
	var info transport.ConnInfo
	if w.from.bulk.Describe(&info); w.staged > 0 || info.Bulk != "tcp" || !strings.Contains(info.Why, "vmsplice") {
		t.Errorf("%d bytes were spliced, and bulk goes by %q since %q", w.staged, info.Bulk, info.Why)
	}
}
