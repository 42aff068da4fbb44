package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/host/status"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func statusOf(t *testing.T, h *lab.Host, opt lab.StartOptions) (s hostStatus) {
	t.Helper()
	r := runXfab(t, h.Namespace, opt, "status", "--json")
	r.says(t, exitDone)
	labtest.Must(t, json.Unmarshal([]byte(r.stdout), &s))
	for _, private := range []string{pumpSecret, pumpHello} {
		if strings.Contains(r.stdout, private) {
			t.Errorf("status shows %q", private)
		}
	}
	return s
}

func TestStatusShowsWhoWaitsForWhom(t *testing.T) {
	near, far := newPair(t, lab.LinkOptions{})
	runXfab(t, near.Namespace, asRoot, "status", "--json").says(t, exitDone, `{"version":1,"interfaces":[],"endpoints":[]}`)
	upInBackground(t, near, "--xdp-group", memberGroup).says(t, exitDone)
	echo := labtest.Spawn(t, far.Namespace, asRoot, "echo")
	addr := echo.ReadLine()
	p := startPump(t, near, asMember, addr)
	p.await("xdp")

	if s := statusOf(t, far, asRoot); len(s.Interfaces) != 0 || len(s.Endpoints) != 1 || s.Endpoints[0].PID != echo.Pid() || s.Endpoints[0].MessagesReceived == 0 {
		t.Errorf("an endpoint with no agent: %+v", s)
	}
	if s := statusOf(t, near, asOutsider); len(s.Endpoints) != 0 || !s.Interfaces[0].Owners[0].Hidden {
		t.Errorf("another user sees %+v", s)
	}

	labtest.Must(t, echo.Signal(syscall.SIGSTOP))
	for deadline := time.Now().Add(hangTimeout); ; time.Sleep(100 * time.Millisecond) {
		peer := statusOf(t, near, asMember).Endpoints[0].Peers[0]
		if peer.Addr == addr && peer.PendingSeconds() > 0.3 && peer.SilenceSeconds > 0.3 && peer.RTTMicros > 0 {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("a stopped peer shows as %+v", peer)
		}
	}
	runXfab(t, near.Namespace, asRoot, "status").says(t, exitDone, "1 of 1 held", fmt.Sprint("0 ", p.Pid(), " 61001"), addr, "has waited")
}

func TestStatusAndDoctorShowSharedMemory(t *testing.T) {
	h, _ := newPair(t, lab.LinkOptions{})
	addr := startEcho(t, h, asRoot)
	startPump(t, h, asRoot, addr).await("shm")
	runXfab(t, h.Namespace, asRoot, "status").says(t, exitDone, "records shm", "shm on memfd")
	startXfab(t, h.Namespace, asRoot, "bench", "--json", "--listen", ":9000")
	runXfab(t, h.Namespace, asOutsider, "doctor", "127.0.0.1:9000").says(t, exitDone, "ok shared memory")
}

func TestStuckPeerComesFirstAndTextIsEscaped(t *testing.T) {
	const hostile = "x\x1b[2J\ny\t\u202e"
	e := status.Endpoint{Addr: hostile, Backend: hostile, Command: hostile, Drops: map[string]uint64{hostile: 1}, Name: hostile, Lost: map[string]uint64{hostile: 1}}
	for i := range 100 {
		e.Peers = append(e.Peers, status.Peer{Addr: fmt.Sprint("node", i), Send: "udp", Receive: "udp", Why: hostile})
	}
	e.Peers[77].Oldest = &status.Operation{Kind: hostile, Peer: hostile, Waiting: hostile, AgeSeconds: 12.345}
	e.Peers[88].SilenceSeconds = 2
	e.Oldest = e.Peers[77].Oldest
	e.Peers[99].HeldUp, e.Peers[99].Service = &status.Backlog{Messages: 970, AgeSeconds: 3.5}, hostile
	var out strings.Builder
	hostStatus{Endpoints: []status.Endpoint{e, {Error: hostile}}}.print(&out, false)
	_, table, _ := strings.Cut(out.String(), "OLDEST PENDING\n")
	rows := strings.Split(table, "\n")
	if !strings.Contains(rows[0], "node99") || !strings.Contains(table, "970 messages unreceived there, the oldest for 3.5s") ||
		!containsAll(rows[1], []string{"node77 udp [1]", "12.3s"}) || !strings.Contains(rows[2], "node88") ||
		!strings.Contains(rows[shownPeers], "80 more") || strings.ContainsAny(out.String(), "\x1b\u202e") || strings.Contains(out.String(), "\ny") {
		t.Error(out.String())
	}
}
