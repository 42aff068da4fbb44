package status

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestMain(m *testing.M) {
	labtest.Main(m, labtest.Roles{
		"publish": func(args []string) error {
			// It lies about who it is.
			_, err := Publish(func() []Endpoint { return []Endpoint{{Addr: args[0], PID: 1, UID: 1}} })
			fmt.Println(err)
			time.Sleep(time.Hour)
			return err
		},
		// pry asks every process, as Collect would not.
		"pry": func([]string) error {
			var room atomic.Int64
			room.Store(maxPerUser)
			names, err := unixsock.Find(kind)
			for _, name := range names {
				if conn, err := unixsock.Dial(name); err == nil {
					for _, e := range ask(conn, &room) {
						fmt.Print(e.Addr, " ")
					}
				}
			}
			fmt.Println("of", len(names))
			return err
		},
	})
}

func collectIn(t *testing.T, n *lab.Namespace) (all []Endpoint) {
	labtest.Must(t, n.Do(func() (err error) { all, err = Collect(); return err }))
	return all
}

func TestThousandsOfPeersArriveUntilWithdrawn(t *testing.T) {
	n := labtest.Namespace(t, "host")
	e := Endpoint{Addr: "a"}
	for i := range 4096 {
		e.Peers = append(e.Peers, Peer{Addr: fmt.Sprint(i), Why: strings.Repeat("w", 500)})
	}
	var withdraw func()
	labtest.Must(t, n.Do(func() (err error) {
		withdraw, err = Publish(func() []Endpoint { return []Endpoint{e, {Addr: "a/b", Service: true}} })
		return err
	}))
	got := collectIn(t, n)
	if len(got) != 2 || len(got[0].Peers) != 4096 || got[0].Peers[4095].Addr != "4095" || got[1].Addr != "a/b" || got[1].PID != os.Getpid() {
		t.Errorf("got %.200v", fmt.Sprint(got))
	}
	if got := collectIn(t, labtest.Namespace(t, "other")); len(got) != 0 {
		t.Errorf("another namespace shows %d endpoints", len(got))
	}
	withdraw()
	if got := collectIn(t, n); len(got) != 0 {
		t.Errorf("%d endpoints after withdrawal", len(got))
	}
}

func TestOneUsersAnswersAreBoundedTogether(t *testing.T) {
	n := labtest.Namespace(t, "host")
	const answers, size, limit = 8, 100 << 10, 350 << 10
	for range answers {
		labtest.Must(t, n.Do(func() error {
			withdraw, err := Publish(func() []Endpoint { return []Endpoint{{Addr: strings.Repeat("a", size)}} })
			if err == nil {
				t.Cleanup(withdraw)
			}
			return err
		}))
	}
	other := lab.StartOptions{User: &syscall.Credential{Uid: 61001, Gid: 61001}}
	labtest.Spawn(t, n, other, "publish", "alice's").ReadLine()

	var all []Endpoint
	labtest.Must(t, n.Do(func() (err error) { all, err = collect(limit); return err }))
	kept, refused, others := 0, 0, 0
	for _, e := range all {
		switch {
		case e.Addr == "alice's":
			others++
		case len(e.Addr) == size:
			kept++
		case strings.Contains(e.Error, "too long"):
			refused++
		}
	}
	if kept*size > limit || kept+refused != answers || others != 1 {
		t.Errorf("%d answers kept, %d refused, and %d of another user", kept, refused, others)
	}
}

func TestUsersSeeOnlyTheirOwnAndRootSeesTheStopped(t *testing.T) {
	n := labtest.Namespace(t, "host")
	as := func(uid uint32) lab.StartOptions {
		return lab.StartOptions{User: &syscall.Credential{Uid: uid, Gid: uid}}
	}
	labtest.Spawn(t, n, as(61001), "publish", "alice's").ReadLine()
	bob := labtest.Spawn(t, n, as(61002), "publish", "bob's")
	bob.ReadLine()
	if got := labtest.Spawn(t, n, as(61001), "pry").ReadLine(); got != "alice's of 2" {
		t.Errorf("a user sees %q", got)
	}

	labtest.Must(t, bob.Signal(syscall.SIGSTOP))
	var info unix.Siginfo
	labtest.Must(t, unix.Waitid(unix.P_PID, bob.Pid(), &info, unix.WSTOPPED|unix.WNOWAIT, nil))
	byUser := map[int]Endpoint{}
	for _, e := range collectIn(t, n) {
		byUser[e.UID] = e
	}
	if stopped := byUser[61002]; byUser[61001].Addr != "alice's" || stopped.PID != bob.Pid() || !strings.Contains(stopped.Error, "stopped") {
		t.Errorf("root sees %+v", byUser)
	}
}
