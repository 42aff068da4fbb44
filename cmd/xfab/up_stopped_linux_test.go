package main

import (
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestProgramsLeaveAStoppedAgentAndReturnWhenItResumes(t *testing.T) {
	near, far := newPair(t, lab.LinkOptions{})
	startXfab(t, near.Namespace, asRoot, "up", lab.Interface, "--foreground")
	startXfab(t, far.Namespace, asRoot, "up", lab.Interface, "--foreground")
	pids := []int{statusOf(t, near, asRoot).Interfaces[0].PID, statusOf(t, far, asRoot).Interfaces[0].PID}

	// The echo opens, and allocates, beside an agent that is stopped already.
	labtest.Must(t, syscall.Kill(pids[1], syscall.SIGSTOP))
	p := startPump(t, near, asRoot, startEcho(t, far, asRoot))
	p.await("xdp")
	labtest.Must(t, syscall.Kill(pids[0], syscall.SIGSTOP))
	awaitReason(t, p, "is stopped: resume it")

	for _, pid := range pids {
		labtest.Must(t, syscall.Kill(pid, syscall.SIGCONT))
	}
	p.await("xdp")
	for deadline := time.Now().Add(time.Minute); len(statusOf(t, far, asRoot).Interfaces[0].Owners) == 0; {
		if time.Now().After(deadline) {
			t.Fatal("the echo never took its queue")
		}
	}
}
