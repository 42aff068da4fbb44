//go:build linux

// Rsh runs a shell command in another test guest, as ssh would but without the
// seconds that a login costs under emulation. It asks for no credentials, so it
// serves only the guests' control network.
//
//	rsh -serve HOST
//	rsh [-wait DURATION] HOST COMMAND...
package main

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

const port = "514"

// A frame is one of these kinds, a 32-bit length, and that many bytes.
const (
	command byte = iota
	stdin        // empty at the end of the input
	stdout
	stderr
	status
)

const maxFrame = 1 << 20

func main() {
	log.SetFlags(0)
	log.SetPrefix("rsh: ")
	serving := flag.Bool("serve", false, "run the commands that arrive at HOST")
	timeout := flag.Duration("wait", 0, "how long to keep dialling a guest that is still booting")
	flag.Parse()
	address := net.JoinHostPort(flag.Arg(0), port)
	switch {
	case *serving && strings.HasPrefix(address, "10.77.0."):
		log.Fatal(serve(address))
	case *serving:
		log.Fatal("only a test guest's control address, 10.77.0.N, may be served")
	case flag.NArg() < 2:
		log.Fatal("usage: rsh HOST COMMAND...")
	}
	code, err := call(address, strings.Join(flag.Args()[1:], " "), *timeout)
	if err != nil {
		log.Print(err)
		code = 255
	}
	os.Exit(code)
}

func call(address, line string, timeout time.Duration) (int, error) {
	deadline := time.Now().Add(timeout)
	conn, err := net.Dial("tcp", address)
	for err != nil && time.Now().Before(deadline) {
		time.Sleep(100 * time.Millisecond)
		conn, err = net.Dial("tcp", address)
	}
	if err != nil {
		return 0, err
	}
	s := &session{conn: conn}
	if err := s.send(command, []byte(line)); err != nil {
		return 0, err
	}
	go func() {
		_, _ = io.Copy(stream{s, stdin}, os.Stdin)
		_ = s.send(stdin, nil)
	}()
	for {
		kind, data, err := s.receive()
		switch {
		case err != nil:
			return 0, fmt.Errorf("lost %s: %w", address, err)
		case kind == stdout:
			_, _ = os.Stdout.Write(data)
		case kind == stderr:
			_, _ = os.Stderr.Write(data)
		case kind == status && len(data) == 1:
			return int(data[0]), nil
		}
	}
}

func serve(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			s := &session{conn: conn}
			code, err := s.run()
			if err != nil {
				fmt.Fprintln(stream{s, stderr}, "rsh:", err)
				code = 255
			}
			_ = s.send(status, []byte{byte(code)})
		}()
	}
}

type session struct {
	conn    net.Conn
	sending sync.Mutex
}

// run runs the caller's command, and kills it if the caller goes away.
func (s *session) run() (int, error) {
	_, line, err := s.receive()
	if err != nil {
		return 0, err
	}
	cmd := exec.Command("/bin/sh", "-c", string(line))
	cmd.Stdout, cmd.Stderr = stream{s, stdout}, stream{s, stderr}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return 0, err
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for {
			_, data, err := s.receive()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
				return
			case len(data) == 0:
				_ = input.Close()
			default:
				_, _ = input.Write(data)
			}
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	if state, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && state.Signaled() {
		return 128 + int(state.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

func (s *session) send(kind byte, data []byte) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	frame := binary.LittleEndian.AppendUint32([]byte{kind}, uint32(len(data)))
	_, err := s.conn.Write(append(frame, data...))
	return err
}

func (s *session) receive() (kind byte, data []byte, err error) {
	var head [5]byte
	if _, err := io.ReadFull(s.conn, head[:]); err != nil {
		return 0, nil, err
	}
	size := binary.LittleEndian.Uint32(head[1:])
	if size > maxFrame {
		return 0, nil, fmt.Errorf("a frame of %d bytes passes the limit of %d", size, maxFrame)
	}
	data = make([]byte, size)
	_, err = io.ReadFull(s.conn, data)
	return head[0], data, err
}

// stream writes frames of one kind.
type stream struct {
	*session
	kind byte
}

func (s stream) Write(data []byte) (int, error) { return len(data), s.send(s.kind, data) }
