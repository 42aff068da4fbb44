package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/agent"
)

// daemonVariable tells an agent that its standard error is a pipe to the "xfab up"
// that started it. It writes its error there, or else readyWord, and closes it.
const (
	daemonVariable = "XFAB_DAEMON"
	readyWord      = "\x00ready"
)

func inBackground() bool { return os.Getenv(daemonVariable) != "" }

// startDaemon runs "xfab up --foreground" apart from the terminal, and returns once it serves.
func startDaemon(ctx context.Context, cfg agent.Config, names []string) error {
	// This name holds even if the file has been replaced, or its directory is closed to us.
	cmd := exec.Command("/proc/self/exe", "up", "--foreground", "--mode="+cfg.Mode, "--group="+cfg.Group, "--xdp-group="+cfg.XDPGroup,
		"--quota="+strconv.Itoa(cfg.Quota), "--metrics="+cfg.Metrics, "--")
	cmd.Args = append(cmd.Args, names...)
	cmd.Args[0] = os.Args[0]
	cmd.Dir, cmd.Env = "/", append(os.Environ(), daemonVariable+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The agent must not keep its caller's locks and pipes. Every kernel that can run it has this call.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	pipe, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("start the agent: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	said, _ := io.ReadAll(pipe) // what is missing shows below
	if strings.Contains(string(said), readyWord) {
		return nil
	}
	err = cmd.Wait()
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case len(said) == 0:
		return fmt.Errorf("the agent ended at once (%w): run it with --foreground to see why", err)
	}
	return errors.New(strings.TrimPrefix(string(said), "xfab: "))
}

// announceReady tells whoever started the agent, "xfab up" or systemd, that it serves.
func announceReady() error {
	if inBackground() {
		null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		defer null.Close()
		_ = os.WriteFile("/proc/self/comm", []byte("xfab"), 0) // or else ps calls it "exe"
		fmt.Fprint(os.Stderr, readyWord)
		return unix.Dup3(int(null.Fd()), unix.Stderr, 0)
	}
	if name := os.Getenv("NOTIFY_SOCKET"); name != "" {
		conn, err := net.Dial("unixgram", name)
		if err == nil {
			defer conn.Close()
			_, err = io.WriteString(conn, "READY=1")
		}
		if err != nil {
			return fmt.Errorf("tell systemd that the agent is ready: %w: unset NOTIFY_SOCKET if it did not start it", err)
		}
	}
	return nil
}
