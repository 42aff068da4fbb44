//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
)

// A worker is a contestant written in Go. Each side is a new process of this program.
type worker struct {
	// serve calls ready once it can be reached, and answers until ctx ends.
	serve func(ctx context.Context, o order, ready func()) error
	// drive warms up, and measures for o.Spec.Duration.
	drive func(ctx context.Context, o order) (bench.Result, error)
}

var workers = map[string]worker{
	"xfab":             {serveXfab, driveXfab},
	"xfab-beside-bulk": {serveXfab, driveBesideBulk},
	"conn":             {serveConn, driveConn},
	"raw-xdp":          bareWorker(openBareXDP),
	"raw-udp":          bareWorker(openBareUDP),
}

// orderVariable holds a worker's order, as JSON.
const orderVariable = "XFAB_COMPARE_ORDER"

// An order tells one side of a worker what to do.
type order struct {
	Worker          string
	Spec            bench.Spec
	Backend, Secret string
	ServerSpin      time.Duration
	// Procs is GOMAXPROCS, or 0 for Go's default.
	Procs int

	// The match fills in the rest.
	Serve          bool
	Server, Client netip.AddrPort
	Profile        string
}

func (m *match) runWorkers(o order) (result bench.Result, err error) {
	o.Spec.Duration = m.duration
	o.Server, o.Client = netip.AddrPortFrom(m.server.IPv4, uint16(m.port)), netip.AddrPortFrom(m.client.IPv4, uint16(m.port))
	server, _, err := m.startWorker(m.server, o)
	if err != nil {
		return result, err
	}
	client, line, err := m.startWorker(m.client, o)
	if err != nil {
		return result, fmt.Errorf("%w %s", err, server.Complaint())
	}
	if m.profile {
		client.Stop(5 * time.Second)
		server.Stop(5 * time.Second)
	}
	err = json.Unmarshal([]byte(line), &result)
	if err == nil && o.Backend == "xdp" && o.Spec.Test != bench.Idle && result.Path != "xdp" {
		err = fmt.Errorf("the packets went by %s: %s", result.Path, result.PathDetail)
	}
	if err == nil && o.Backend == "auto" && !strings.HasPrefix(result.PathDetail, "xdp") {
		err = fmt.Errorf("auto did not use AF_XDP: %s", result.PathDetail)
	}
	return result, err
}

// startWorker returns with the side's first line: a server's when it is ready, a client's result.
func (m *match) startWorker(s side, o order) (*lab.Job, string, error) {
	o.Serve = s == m.server
	if m.profile {
		name := strings.NewReplacer("/", "-", " ", "-").Replace(m.row.name)
		o.Profile = filepath.Join(m.out, "profiles", fmt.Sprintf("%s.%s.%d", name, s.name, m.matches))
	}
	text, err := json.Marshal(o)
	if err != nil {
		return nil, "", err
	}
	procs := "GOMAXPROCS="
	if o.Procs > 0 {
		procs += fmt.Sprint(o.Procs)
	}
	job, err := m.start(s, []string{orderVariable + "=" + string(text), procs}, m.self)
	if err != nil {
		return nil, "", err
	}
	line, err := job.Line(m.ctx)
	if err != nil {
		return nil, "", fmt.Errorf("the %s: %w", s.name, err)
	}
	return job, line, nil
}

// work is the main function of a worker's process.
func work(ctx context.Context, text string) error {
	var o order
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	w, ok := workers[o.Worker]
	if !ok {
		return fmt.Errorf("there is no worker %q", o.Worker)
	}
	if o.Profile != "" {
		f, err := os.Create(o.Profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if o.Serve {
		return w.serve(ctx, o, func() { fmt.Println("ready") })
	}
	result, err := w.drive(ctx, o)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// config is the side's fabric.Config.
func (o order) config() fabric.Config {
	cfg := fabric.Config{Backend: o.Backend}
	if o.Secret != "" {
		cfg.Secret = []byte(o.Secret)
	}
	if o.Serve {
		cfg.Listen, cfg.Spin = o.Server.String(), o.ServerSpin
	}
	return cfg
}

func serveXfab(ctx context.Context, o order, ready func()) error {
	server, err := bench.Listen(o.config())
	if err != nil {
		return err
	}
	ready()
	return server.Serve(ctx)
}

// dialXfab returns a client once its path has settled: AF_XDP joins in after
// the handshake, and later still while the last match's socket holds the queue.
func dialXfab(ctx context.Context, ep *fabric.Endpoint, o order) (*bench.Client, error) {
	client, err := bench.Dial(ctx, ep, o.Server.String())
	if err != nil || o.Backend == "udp" {
		return client, err
	}
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); {
		probe, err := client.Run(ctx, bench.Spec{Op: bench.Send, Test: bench.Latency, Count: 64})
		if err != nil || probe.Path == "xdp" {
			return client, err
		}
		time.Sleep(time.Millisecond)
	}
	return client, nil // the result will show the path
}

func driveXfab(ctx context.Context, o order) (bench.Result, error) {
	ep, err := fabric.Open(o.config())
	if err != nil {
		return bench.Result{}, err
	}
	defer ep.Close()
	client, err := dialXfab(ctx, ep, o)
	if err != nil {
		return bench.Result{}, err
	}
	return client.Run(ctx, o.Spec)
}

// driveBesideBulk measures one peer while the same endpoint streams writes to
// another. The result's bandwidth is that of the writes.
func driveBesideBulk(ctx context.Context, o order) (bench.Result, error) {
	ep, err := fabric.Open(o.config())
	if err != nil {
		return bench.Result{}, err
	}
	defer ep.Close()
	pinger, err := dialXfab(ctx, ep, o)
	if err != nil {
		return bench.Result{}, err
	}
	writer, err := dialXfab(ctx, ep, o)
	if err != nil {
		return bench.Result{}, err
	}

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		_, err := writer.Run(ctx, bench.Spec{Op: bench.Write, Test: bench.Bandwidth, Size: huge, Register: true, Count: 1 << 40})
		stop(errors.Join(errors.New("the bulk transfer ended"), err))
	}()
	const flowing = 4 // writes started: more than a window
	if err := await(ctx, "bulk to flow", func() (bool, error) { return ep.Stats().Accesses >= flowing, nil }); err != nil {
		return bench.Result{}, context.Cause(ctx)
	}
	start, before := time.Now(), ep.Stats().Accesses
	result, err := pinger.Run(ctx, o.Spec)
	if ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	bulk := bench.Result{Size: huge}
	bulk.SetRate(int64(ep.Stats().Accesses-before), time.Since(start))
	if err == nil && bulk.Ops == 0 {
		err = errors.New("the ping-pong starved the bulk transfer")
	}
	result.GbitPerS = bulk.GbitPerS
	return result, err
}
