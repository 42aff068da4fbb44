//go:build linux

package main

// The rows that run on a net.Conn: by themselves, and under gRPC.

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	xstream "github.com/xfab-io/xfab/fabric/stream"
	"github.com/xfab-io/xfab/internal/mono"
)

const connService = "conn"

func onStream(name, backend string, spec bench.Spec, vary ...variation) row {
	return workerRow(row{name: name, attach: backend != "udp"}, task{Worker: "conn", Backend: backend, Spec: spec}, vary...)
}

// onTCP runs on a net.TCPConn, and with a secret on TLS over it.
func onTCP(name string, spec bench.Spec, vary ...variation) row {
	spec.TCP = true
	return workerRow(row{name: name}, task{Worker: "conn", Spec: spec}, vary...)
}

// serveConn echoes in a latency test. Otherwise it reads to the end, and then closes.
func serveConn(ctx context.Context, o task, ready func()) error {
	listener, err := listenConn(o)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	ready()
	buf := filled(max(o.Spec.Size, large))
	if o.Spec.Test == bench.Bandwidth {
		buf = buf[:o.Spec.Size]
	}
	for {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			return nil
		}
		for at := 0; err == nil; {
			var n int
			n, err = conn.Read(buf[at:])
			if o.Spec.Test == bench.Bandwidth {
				at = (at + n) % len(buf) // each byte goes to its place in the message
			} else if err == nil && o.Spec.Test == bench.Latency {
				_, err = conn.Write(buf[:n])
			}
		}
		if err != io.EOF { //nolint:errorlint // Read returns it bare
			return err
		}
		conn.Close()
	}
}

// listenConn and dialConn leave their endpoint open: it ends with the process.
func listenConn(o task) (net.Listener, error) {
	if o.Spec.TCP && o.Secret != "" {
		return listenTLS(o.Server.String())
	}
	if o.Spec.TCP {
		return net.Listen("tcp", o.Server.String())
	}
	ep, err := fabric.Open(o.config())
	if err != nil {
		return nil, err
	}
	return xstream.Listen(ep, connService)
}

func listenTLS(addr string) (net.Listener, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	return tls.Listen("tcp", addr, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}}})
}

func dialConn(ctx context.Context, o task) (net.Conn, error) {
	if o.Spec.TCP && o.Secret != "" {
		return tls.Dial("tcp", o.Server.String(), &tls.Config{InsecureSkipVerify: true}) //nolint:gosec // the server is our own, and its key is new
	}
	if o.Spec.TCP {
		return net.Dial("tcp", o.Server.String())
	}
	ep, err := fabric.Open(o.config())
	if err != nil {
		return nil, err
	}
	conn, err := xstream.Dial(ctx, ep, o.Server.String()+"/"+connService)
	if err != nil || o.Backend == "udp" || o.NoAgent {
		return conn, err
	}
	return conn, await(ctx, "AF_XDP to join in", func() (bool, error) { return conn.(*xstream.Conn).Path().Send == "xdp", nil })
}

func driveConn(ctx context.Context, o task) (bench.Result, error) {
	result := bench.Result{Op: bench.Send, Test: o.Spec.Test, Size: o.Spec.Size, Backend: o.Backend, Path: "tcp"}
	conn, err := dialConn(ctx, o)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	buf := filled(result.Size)
	if _, err := passConn(conn, buf, &result, o.Spec.Duration/8); err != nil {
		return result, err
	}
	start := mono.Now()
	ops, err := passConn(conn, buf, &result, o.Spec.Duration)
	if err != nil {
		return result, err
	}
	if c, ok := conn.(*xstream.Conn); ok {
		result.Path, result.PathDetail = c.Path().Send, c.Path().String()
		if o.Spec.Test == bench.Bandwidth {
			result.Path = c.Path().Bulk
		}
	}
	// The clock stops when the server has read everything.
	if err := conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		return result, err
	}
	_, err = io.Copy(io.Discard, conn)
	result.SetRate(ops, mono.Now().Sub(start))
	return result, err
}

func passConn(conn net.Conn, buf []byte, result *bench.Result, duration time.Duration) (ops int64, err error) {
	timings := bench.NewTimings()
	last := mono.Now()
	for end := last.Add(duration); last < end && err == nil; ops++ {
		if _, err = conn.Write(buf); err == nil && result.Test == bench.Latency {
			_, err = io.ReadFull(conn, buf)
		}
		now := mono.Now()
		timings.Add(now.Sub(last))
		last = now
	}
	if result.Test == bench.Latency {
		result.SetLatency(timings, 2)
	}
	return ops, err
}

// grpc runs examples/grpc, which is a program of its own because gRPC is not among this module's dependencies.
func grpc(name, backend string, spec bench.Spec, vary ...variation) row {
	r := row{name: name, headline: headlineOf(spec), binary: "grpc-example", ours: backend != "tcp", attach: backend != "tcp"}
	for _, v := range vary {
		v(&r, new(task))
	}
	r.run = func(m *trial) (bench.Result, error) {
		result := bench.Result{Op: bench.Send, Test: spec.Test, Size: spec.Size, Backend: backend, Path: "tcp"}
		program := m.built(r.binary)
		addr := netip.AddrPortFrom(m.server.IPv4, uint16(m.port)).String()
		server, err := m.start(m.server, nil, program, "-backend", backend, "-listen", addr)
		if err == nil {
			_, err = server.Line(m.ctx) // it speaks once it is ready
		}
		if err != nil {
			return result, err
		}
		test, format, figures := "stream", "%d messages in %f s, %f Gbit/s, over %s", []any{new(float64)}
		if spec.Test == bench.Latency {
			test, format, figures = "unary", "%d calls in %f s, median %f µs, p99 %f µs, over %s", []any{&result.P50, &result.P99}
		}
		client, err := m.start(m.client, nil, program, "-backend", backend, "-test", test,
			"-callers", fmt.Sprint(max(spec.Parallel, 1)), "-duration", m.duration.String(), addr)
		if err != nil {
			return result, err
		}
		out, err := client.Output(m.ctx)
		if err != nil {
			return result, err
		}
		if _, err := fmt.Sscanf(out, format, slices.Concat([]any{&result.Ops, &result.Seconds}, figures, []any{&result.Path})...); err != nil {
			return result, fmt.Errorf("read %q: %w", out, err)
		}
		if r.attach && result.Path != "xdp" {
			return result, fmt.Errorf("%s did not use AF_XDP: %s", backend, out)
		}
		result.SetRate(result.Ops, microseconds(result.Seconds*1e6))
		return result, nil
	}
	return r
}
