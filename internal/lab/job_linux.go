package lab

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// A Job is a Process whose output is read line by line. It is in a process
// group of its own, so that Ctrl-C reaches only its parent, which ends it.
type Job struct {
	*Process
	lines  chan string
	stdout *os.File
	stderr tail
}

// StartJob starts cmd in n, or if that is nil in this process's own namespace.
// Call Kill or Stop on the Job even if it has ended.
func StartJob(n *Namespace, cmd *exec.Cmd, opt StartOptions) (*Job, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer w.Close()
	j := &Job{lines: make(chan string, 1024), stdout: r}
	cmd.Stdout, cmd.Stderr = w, &j.stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = time.Second // for a grandchild that keeps standard error open
	if n == nil {
		j.Process, err = Start(cmd, opt)
	} else {
		j.Process, err = n.Start(cmd, opt)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	go func() {
		defer close(j.lines)
		for lines := bufio.NewReader(r); ; {
			line, err := lines.ReadString('\n')
			if line != "" {
				j.lines <- strings.TrimSuffix(line, "\n")
			}
			if err != nil {
				return
			}
		}
	}()
	return j, nil
}

// Line waits for the next line of standard output. After the last, it returns
// how the job ended, with its LastError; for success that error is an io.EOF.
func (j *Job) Line(ctx context.Context) (string, error) {
	select {
	case line, ok := <-j.lines:
		if ok {
			return line, nil
		}
	case <-ctx.Done():
		return "", ctx.Err()
	}
	select {
	case <-j.Done():
	case <-ctx.Done():
		return "", ctx.Err()
	}
	name := filepath.Base(j.cmd.Args[0])
	if err := j.Wait(); err != nil {
		return "", fmt.Errorf("%s: %w: %s", name, err, j.LastError())
	}
	return "", fmt.Errorf("%s has ended: %w", name, io.EOF)
}

// Output waits for the job to succeed, and returns the rest of its standard output.
func (j *Job) Output(ctx context.Context) (string, error) {
	var text strings.Builder
	for {
		line, err := j.Line(ctx)
		if errors.Is(err, io.EOF) {
			return text.String(), nil
		}
		if err != nil {
			return text.String(), err
		}
		text.WriteString(line + "\n")
	}
}

// LastError returns the last line so far of standard error.
func (j *Job) LastError() string {
	j.stderr.mu.Lock()
	defer j.stderr.mu.Unlock()
	text := bytes.TrimSpace(j.stderr.kept)
	return string(text[bytes.LastIndexByte(text, '\n')+1:])
}

// Stop asks the job to end by SIGTERM, and kills it if it has not within timeout.
func (j *Job) Stop(timeout time.Duration) {
	_ = j.Signal(syscall.SIGTERM) // fails only if it has ended
	select {
	case <-j.Done():
	case <-time.After(timeout):
	}
	j.Kill()
}

// Kill ends the job, if it still runs, and drops what is left of its output.
func (j *Job) Kill() {
	j.Process.Kill()
	_ = j.stdout.Close() // ends the reader
	for range j.lines {
	}
}

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	kept []byte
}

func (t *tail) Write(p []byte) (int, error) {
	const keep = 4096
	t.mu.Lock()
	defer t.mu.Unlock()
	t.kept = append(t.kept, p...)
	t.kept = t.kept[max(len(t.kept)-keep, 0):]
	return len(p), nil
}
