package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// asCommand makes the test binary, and whatever it starts of itself, act as xfab.
const asCommand = "XFAB_TEST_AS_COMMAND"

// hangTimeout bounds a wait that only a hang should exhaust.
const hangTimeout = time.Minute

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	labtest.Main(m, labtest.Roles{"echo": echoRole, "pump": pumpRole})
}

var (
	asRoot = lab.StartOptions{}
	// These users and their group need not exist on the machine.
	asMember   = lab.StartOptions{User: &syscall.Credential{Uid: 61001, Gid: 61001, Groups: []uint32{61100}}}
	asOutsider = lab.StartOptions{User: &syscall.Credential{Uid: 61002, Gid: 61002}}
)

const memberGroup = "61100"

func xfabCommand(args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	// The race detector would sleep for a second at each exit.
	cmd.Env = append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

type result struct {
	status         int
	stdout, stderr string
}

// runXfab runs the command in a namespace.
func runXfab(t *testing.T, n *lab.Namespace, opt lab.StartOptions, args ...string) result {
	t.Helper()
	return runProcess(t, n, opt, xfabCommand(args...))
}

func runProcess(t *testing.T, n *lab.Namespace, opt lab.StartOptions, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	p, err := n.Start(cmd, opt)
	labtest.Must(t, err)
	defer time.AfterFunc(hangTimeout, p.Kill).Stop()
	if err := p.Wait(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// startXfab starts the command in a namespace, and waits for its first line.
func startXfab(t *testing.T, n *lab.Namespace, opt lab.StartOptions, args ...string) *lab.Job {
	t.Helper()
	return startCommand(t, n, opt, xfabCommand(args...))
}

func startCommand(t *testing.T, n *lab.Namespace, opt lab.StartOptions, cmd *exec.Cmd) *lab.Job {
	t.Helper()
	job, err := lab.StartJob(n, cmd, opt)
	labtest.Must(t, err)
	t.Cleanup(job.Kill)
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()
	_, err = job.Line(ctx)
	labtest.Must(t, err)
	return job
}

// says checks the status and standard output of a command that has no complaint.
func (r result) says(t *testing.T, status int, words ...string) {
	t.Helper()
	if r.status != status || r.stderr != "" || strings.Contains(r.stdout, "\x1b") || !containsAll(r.stdout, words) {
		t.Fatalf("want status %d and %q; got status %d and\n%s%s", status, words, r.status, r.stdout, r.stderr)
	}
}

// complains checks that a command printed one line of error and nothing else.
func (r result) complains(t *testing.T, status int, words ...string) {
	t.Helper()
	if r.status != status || r.stdout != "" || strings.Count(r.stderr, "\n") != 1 || !containsAll(r.stderr, words) {
		t.Errorf("want status %d and one line with %q; got status %d and\n%s%s", status, words, r.status, r.stdout, r.stderr)
	}
}

// containsAll disregards how text is spaced into columns.
func containsAll(text string, words []string) bool {
	text = strings.Join(strings.Fields(text), " ")
	for _, w := range words {
		if !strings.Contains(text, w) {
			return false
		}
	}
	return true
}
