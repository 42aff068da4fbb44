package shm

import (
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// linkedPair is pair with the sockets.
func linkedPair(t *testing.T) (from, to *conn) {
	from, to, _ = pair(t)
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	from.socket, to.socket = sockets[0], sockets[1]
	return from, to
}

// The neighbour wakes a sleeper once, and a read that looks for its file may take that message.
func TestReadLosesNoWakeUp(t *testing.T) {
	from, to := linkedPair(t)
	read := &transport.RMA{Verb: transport.Read, Ref: region.Ref{ID: 1}, Alone: true}
	read.Ref.MarkMappable()
	to.Post(read)
	to.deactivate()
	to.t.awake = false
	from.Send(nil, []byte("news"))
	from.flush()
	to.Post(read)
	if _, _, err := receive(to.socket, make([]byte, 1)); err != nil && (!to.link.Linked() || !to.t.awake) {
		t.Error("a record waits, and nothing will wake its reader")
	}
}

// The engine passes over the long messages of a peer that is silent for longer.
func TestBeatsComeEverySecondWhateverTheTimeout(t *testing.T) {
	from, _, _ := pair(t)
	if wait := from.t.timers.Due().Sub(mono.Now()); wait > time.Second {
		t.Errorf("with a PeerTimeout of %v, the next beat comes in %v", from.t.cfg.PeerTimeout, wait)
	}
}

func TestAbortIsSeenWhileAForkedChildHoldsTheSocket(t *testing.T) {
	from, to := linkedPair(t)
	inherited, err := unix.Dup(from.socket)
	must(t, err)
	defer closeFile(&inherited)
	from.Abort()
	from.poll(mono.Now())
	if to.readSocket(); !to.hungUp {
		t.Error("the neighbour sees an open connection")
	}
}

// Each Connect that is under way holds a meeting.
func TestMeetingsLeaveTheProgramItsDescriptors(t *testing.T) {
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	var last obstacle
	for i := range 64 {
		m := new(meeting)
		t.Cleanup(m.close)
		if last = failure(cannotBind, m.bind(fmt.Sprintf("@xfab/test/%d/%d", os.Getpid(), i))); last.reason != noReason {
			m.close()
		}
	}
	own, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if closeFile(&own); err != nil || last.reason != fewDescriptors {
		t.Errorf("the program's open gives %v, and the last meeting: %v", err, last)
	}
}
