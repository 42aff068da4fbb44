//go:build linux

package main

// Calls over TCP, by hand. A message is its length, its caller's number and its bytes.
// Neither way has methods, deadlines or limits, and the server answers on the reading goroutine.

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"

	"github.com/xfab-io/xfab/bench"
)

func appendCall(b []byte, id uint32, body []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(b, uint32(len(body))), id), body...)
}

func readCall(r *bufio.Reader, buf []byte) (id uint32, body []byte, err error) {
	head, err := r.Peek(8)
	if err != nil {
		return 0, nil, err
	}
	size, id := int(binary.LittleEndian.Uint32(head)), binary.LittleEndian.Uint32(head[4:])
	_, _ = r.Discard(len(head)) // it is buffered
	body = slices.Grow(buf[:0], size)[:size]
	_, err = io.ReadFull(r, body)
	return id, body, err
}

// callBuffer has room for a request of each caller that shares a connection.
func callBuffer(o task) int {
	if o.Worker == "tcp-shared" {
		return 128 << 10
	}
	return 512
}

// serveTCPCalls makes one read and one write for all the requests that a connection has.
func serveTCPCalls(ctx context.Context, o task, ready func()) error {
	listener, err := net.Listen("tcp", o.Server.String())
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	for ready(); ; {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			var body, out []byte
			var err error
			for r := bufio.NewReaderSize(conn, callBuffer(o)); err == nil; {
				var id uint32
				if id, body, err = readCall(r, body); err != nil {
					return
				}
				if out = appendCall(out, id, body); r.Buffered() == 0 {
					_, err = conn.Write(out)
					out = out[:0]
				}
			}
		}()
	}
}

// driveTCPLoop gives each caller a connection, on which it writes and then reads.
func driveTCPLoop(_ context.Context, o task) (bench.Result, error) {
	var callers []caller
	for range max(o.Spec.Parallel, 1) {
		conn, err := net.Dial("tcp", o.Server.String())
		if err != nil {
			return bench.Result{}, err
		}
		r, out := bufio.NewReaderSize(conn, callBuffer(o)), []byte(nil)
		callers = append(callers, func(request, buf []byte) (reply []byte, err error) {
			out = appendCall(out[:0], 0, request)
			if _, err = conn.Write(out); err == nil {
				_, reply, err = readCall(r, buf)
			}
			return reply, err
		})
	}
	return measureCalls(o, callers)
}

// driveTCPShared has all callers share one connection. One goroutine hands out the
// replies, and the first caller to find nothing queued writes for all that are ready.
func driveTCPShared(_ context.Context, o task) (bench.Result, error) {
	conn, err := net.Dial("tcp", o.Server.String())
	if err != nil {
		return bench.Result{}, err
	}
	var mu sync.Mutex
	var queued []byte
	callers := make([]caller, o.Spec.Parallel)
	bufs, done := make([][]byte, len(callers)), make([]chan struct{}, len(callers))
	for id := range callers {
		done[id] = make(chan struct{}, 1)
		callers[id] = func(request, buf []byte) (_ []byte, err error) {
			mu.Lock()
			first := len(queued) == 0
			queued, bufs[id] = appendCall(queued, uint32(id), request), buf
			if mu.Unlock(); first {
				if len(callers) > 1 {
					runtime.Gosched()
				}
				mu.Lock()
				_, err = conn.Write(queued)
				queued = queued[:0]
				mu.Unlock()
			}
			if _, ok := <-done[id]; !ok {
				return nil, io.ErrUnexpectedEOF
			}
			return bufs[id], err
		}
	}
	go func() {
		r := bufio.NewReaderSize(conn, callBuffer(o))
		for id, body, err := readCall(r, nil); err == nil; id, body, err = readCall(r, body) {
			bufs[id] = append(bufs[id], body...)
			done[id] <- struct{}{}
		}
		for _, c := range done {
			close(c)
		}
	}()
	return measureCalls(o, callers)
}
