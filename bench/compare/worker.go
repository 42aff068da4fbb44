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
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
)

// A worker is an implementation written in Go. Each side is a new process of this program.
type worker struct {
	// serve calls ready once it can be reached, and answers until ctx ends.
	serve func(ctx context.Context, o task, ready func()) error
	// drive warms up, and measures for o.Spec.Duration.
	drive func(ctx context.Context, o task) (bench.Result, error)
	// send replaces drive in clients that wait for a signal.
	send func(ctx context.Context, o task, ready func()) error
}

var workers = map[string]worker{
	"xfab":             {serve: serveXfab, drive: driveXfab},
	"xfab-beside-bulk": {serve: serveXfab, drive: driveBesideBulk},
	"conn":             {serve: serveConn, drive: driveConn},
	"rpc":              {serve: serveRPC, drive: driveRPC},
	"tcp-loop":         {serve: serveTCPCalls, drive: driveTCPLoop},
	"tcp-shared":       {serve: serveTCPCalls, drive: driveTCPShared},
	"idle-peers":       {serve: serveEcho, drive: driveBesideIdle},
	"fan-in":           {serve: serveFanIn, send: sendFanIn},
	"raw-xdp":          bareWorker(openBareXDP),
	"raw-shm":          bareWorker(openBareRing),
	"copy":             {serve: serveNothing, drive: driveCopy},
}

// taskVariable holds a worker's task, as JSON.
const taskVariable = "XFAB_COMPARE_ORDER"

// A task tells one side of a worker what to do. A base revision's workers
// read it too, so fields keep their names, and new ones are left out when zero.
type task struct {
	Worker          string
	Spec            bench.Spec
	Backend, Secret string
	ServerSpin      time.Duration
	// Procs is GOMAXPROCS, or 0 for Go's default.
	Procs     int
	FanIn     fanInLoad `json:",omitzero"`
	IdlePeers int       `json:",omitzero"`
	// User, if not zero, is the user and group that both sides become.
	User int `json:",omitzero"`
	// NoAgent says that auto will find no program attached.
	NoAgent bool              `json:",omitzero"`
	Options map[string]string `json:",omitzero"`

	// The trial fills in the rest.
	Serve          bool
	Server, Client netip.AddrPort
	Profile        string
}

func (m *trial) runWorkers(o task) (result bench.Result, err error) {
	o.Spec.Duration, o.IdlePeers = m.duration, scaled(m.options, o.IdlePeers)
	o.Server, o.Client = netip.AddrPortFrom(m.server.IPv4, uint16(m.port)), netip.AddrPortFrom(m.client.IPv4, uint16(m.port))
	server, _, err := m.startWorker(m.server, o)
	if err != nil {
		return result, err
	}
	_, line, err := m.startWorker(m.client, o)
	if err != nil {
		return result, fmt.Errorf("%w %s", err, server.LastError())
	}
	m.finishProfiles()
	err = json.Unmarshal([]byte(line), &result)
	if err == nil && o.Backend == "xdp" && o.Spec.Test != bench.Idle && result.Path != "xdp" {
		err = fmt.Errorf("the packets went by %s: %s", result.Path, result.PathDetail)
	}
	if err == nil && o.Backend == "auto" && !strings.HasPrefix(strings.TrimPrefix(result.PathDetail, "udp out, "), o.fastPath()) {
		err = fmt.Errorf("auto did not use %s: %s", o.fastPath(), result.PathDetail)
	}
	if err == nil && o.Backend == "auto" && o.Spec.Size >= large && o.fastPath() != "shm" && result.Path != "tcp" && !m.row.base && !m.smoke() {
		err = fmt.Errorf("bulk went by %s: %s", result.Path, result.PathDetail)
	}
	return result, err
}

// finishProfiles lets the workers end in good order, if they have profiles to write.
func (m *trial) finishProfiles() {
	if m.profile {
		for _, job := range slices.Backward(m.jobs) {
			job.Stop(5 * time.Second)
		}
	}
}

// startWorker returns with the side's first line: a server's when it is ready, a client's result.
func (m *trial) startWorker(s side, o task) (*lab.Job, string, error) {
	o.Serve = s == m.server
	if m.profile {
		name := strings.NewReplacer("/", "-", " ", "-").Replace(m.row.name)
		o.Profile = filepath.Join(m.out, "profiles", fmt.Sprintf("%s.%s.%d", name, s.name, m.trials))
	}
	text, err := json.Marshal(o)
	if err != nil {
		return nil, "", err
	}
	procs := "GOMAXPROCS="
	if o.Procs > 0 {
		procs += fmt.Sprint(o.Procs)
	}
	job, err := m.start(s, []string{taskVariable + "=" + string(text), procs}, m.built("compare"))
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
	var o task
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields() // as a base, it must not measure something else than it was asked
	if err := decoder.Decode(&o); err != nil {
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
	if o.User != 0 {
		// Changing user clears the signal for the parent's death.
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(o.User), syscall.Setuid(o.User), unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)); err != nil {
			return err
		}
	}
	ready := func() { fmt.Println("ready") }
	if o.Serve {
		return w.serve(ctx, o, ready)
	}
	if w.send != nil {
		return w.send(ctx, o, ready)
	}
	result, err := w.drive(ctx, o)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// fastPath is what auto should take.
func (o task) fastPath() string {
	switch {
	case o.Server.Addr() == o.Client.Addr():
		return "shm"
	case o.NoAgent:
		return "udp"
	case o.User != 0:
		return "ring"
	}
	return "xdp"
}

// config is the side's fabric.Config.
func (o task) config() fabric.Config {
	cfg := fabric.Config{Backend: o.Backend, Options: o.Options}
	if o.Secret != "" {
		cfg.Secret = []byte(o.Secret)
	}
	if o.Serve {
		cfg.Listen, cfg.Spin = o.Server.String(), o.ServerSpin
	}
	return cfg
}

func serveXfab(ctx context.Context, o task, ready func()) error {
	server, err := bench.Listen(o.config())
	if err != nil {
		return err
	}
	ready()
	return server.Serve(ctx)
}

// dialXfab returns a client once its path is stable: AF_XDP joins in after
// the handshake, and later still while the last trial's socket holds the queue.
func dialXfab(ctx context.Context, ep *fabric.Endpoint, o task) (*bench.Client, error) {
	client, err := bench.Dial(ctx, ep, o.Server.String())
	if err != nil || o.Backend == "udp" {
		return client, err
	}
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); {
		probe, err := client.Run(ctx, bench.Spec{Op: bench.Send, Test: bench.Latency, Count: 64})
		if err != nil || probe.Path == o.fastPath() {
			return client, err
		}
		time.Sleep(time.Millisecond)
	}
	return client, nil // the result will show the path
}

func driveXfab(ctx context.Context, o task) (bench.Result, error) {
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
func driveBesideBulk(ctx context.Context, o task) (bench.Result, error) {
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
