package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os/user"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/netmon"
	"github.com/xfab-io/xfab/internal/host/unixsock"
)

// Agent holds the XDP or tc program on one interface and serves claims.
type Agent struct {
	cfg         Config
	ifindex     int
	gid, xdpGID int // of Config.Group and XDPGroup, or -1
	namespace   Namespace
	program     *bpf.Program
	attachment  attachment
	server      *unixsock.Server
	links       *netmon.Monitor

	stop     chan error    // the first reason to end; nil if it was asked to
	recheck  chan struct{} // asks follow for a refresh
	detached chan struct{} // closed when the program is off the interface
	done     chan struct{}
	err      error

	// mu guards the program's tables and what follows.
	mu               sync.Mutex
	device           Device
	hook             tcHook
	ended            bool // once set, nothing is attached again
	ipsec            ipsec
	nftables         nftables
	rules            rules
	policyErr        error          // why the IPsec policies could not be read
	tcx              trafficControl // the part of rules that must be polled
	tcxRead          time.Time
	queues           [bpf.MaxQueues]queue
	leases           map[*lease]bool
	abandoned        map[uint32]int // unbound sockets that a user may still have
	charges          charges
	lastOwner        uint32
	claims, refusals uint64
	releases         uint64 // leases that have ended, other than to be claimed again
	ringsFreed       uint64 // of leases that had nothing else
	wanted           bool   // whether a claim was refused since the last of them
}

// RunningError is Start's error when the interface has an agent already.
type RunningError struct{ Status Status }

func (e *RunningError) Error() string {
	return fmt.Sprintf("%s already has an agent, process %d", e.Status.Interface, e.Status.PID)
}

func (e *RunningError) Unwrap() error { return ErrBusy }

// Start attaches the program and serves until Close or Down, or until the
// interface goes. The agent stays in the network namespace of the calling
// thread. It takes over from an endpoint that had attached by itself.
func Start(cfg Config) (a *Agent, err error) {
	for try := range 10 {
		if a, err = start(cfg); !errors.Is(err, errRival) {
			break
		}
		time.Sleep(rand.N(retryPause << try)) // both gave way
	}
	return a, err
}

var errRival = refuse(ErrBusy, "other agents keep starting on the interface")

func start(cfg Config) (_ *Agent, err error) {
	defer func() { err = explain(err) }()
	cfg.Mode, cfg.Quota = cmp.Or(cfg.Mode, Auto), cmp.Or(cfg.Quota, DefaultQuota)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	cfg.mapFirst = cfg.mapFirst || !KernelAtLeast(6, 4)
	if !slices.Contains(Modes, cfg.Mode) {
		return nil, fmt.Errorf("there is no mode %q: use auto, native, generic or tc", cfg.Mode)
	}
	a := &Agent{
		cfg: cfg, stop: make(chan error, 1), recheck: make(chan struct{}, 1), detached: make(chan struct{}), done: make(chan struct{}),
		leases: map[*lease]bool{}, abandoned: map[uint32]int{},
	}
	if a.gid, err = LookupGroup(cfg.Group); err != nil {
		return nil, err
	}
	if a.xdpGID, err = LookupGroup(cfg.XDPGroup); err != nil {
		return nil, err
	}
	if a.gid >= 0 || a.xdpGID >= 0 {
		ringsAreSafe() // finding out is slow, and the first member should not wait for it
	}
	if a.device, err = FindDevice(cfg.Interface); err != nil {
		return nil, err
	}
	if a.device.MAC == nil {
		return nil, refuse(ErrUnsupported, "%s is not an Ethernet interface: programs use kernel UDP there, which needs no agent", a.device.Name)
	}
	a.ifindex = a.device.Index
	if a.namespace, err = CurrentNamespace(); err != nil {
		return nil, err
	}
	if err := a.takeInterface(); err != nil {
		a.release()
		// Two may have started at once.
		if errors.Is(err, ErrBusy) {
			if s, queryErr := Query(a.ifindex); queryErr == nil {
				return nil, &RunningError{s}
			}
		}
		return nil, err
	}
	go a.run()
	return a, nil
}

func (a *Agent) takeInterface() error {
	old, err := Query(a.ifindex)
	switch {
	case err == nil && (!old.Embedded || a.cfg.embedded):
		return &RunningError{old}
	case err != nil && !errors.Is(err, ErrNoAgent):
		return err
	}
	if a.program, err = LoadProgram(); err != nil {
		return err
	}
	if a.links, err = netmon.Links(unix.RTNLGRP_TC); err != nil {
		return err
	}
	if err := a.refresh(); err != nil {
		return err
	}
	others, err := unixsock.Find(agentKind(a.ifindex))
	if err != nil {
		return err
	}
	// Listening first makes the endpoint that hands over wait for us, not attach again.
	listener, err := unixsock.Listen(agentKind(a.ifindex))
	if err != nil {
		return err
	}
	if !old.Embedded {
		others = nil
	}
	if err := a.becomeOnly(listener.Addr().String(), others); err != nil {
		listener.Close()
		return err
	}
	for i := range a.queues {
		a.queues[i].freed = time.Now() // the clients of an earlier agent may be closing theirs
	}
	a.server = unixsock.Serve(listener, a.handle)
	return nil
}

// becomeOnly attaches, unless another agent listens than this one and the embedded one
// that it replaces. tc, unlike XDP, would take a second program.
func (a *Agent) becomeOnly(self string, embedded []string) error {
	names, err := unixsock.Find(agentKind(a.ifindex))
	if err != nil {
		return err
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == self || slices.Contains(embedded, name) })
	if askAmong(names, a.ifindex, func(conn *unixsock.Conn) error { return conn.Close() }) == nil {
		return errRival
	}
	if a.cfg.Mode != TC && a.device.NeedsTC() == "" {
		if err := TrySocket(a.device); err != nil {
			return err
		}
	}
	// If this fails, so does the attach, and says why.
	_ = askAmong(embedded, a.ifindex, func(conn *unixsock.Conn) error {
		defer conn.Close()
		_, err := exchange(conn, opHandOver)
		return err
	})
	_ = a.detachTC() // what a killed agent has left does no harm
	if a.attachment, err = a.attach(); err != nil {
		return err
	}
	if err = a.refresh(); err != nil && a.attachment.mode != TC { // attaching can change the queues
		a.refreshSoon()
		return nil
	}
	return err
}

// detach takes the program off the interface.
func (a *Agent) detach() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended = true; a.attachment.mode != TC {
		a.attachment.link.Close()
	} else if err := a.namespace.Do(a.detachTC); err != nil {
		a.cfg.Logger.Warn("a tc filter that does nothing stays on the interface", "error", err)
	}
}

// LoadProgram is bpf.Load, with the remedy for a failure.
func LoadProgram() (*bpf.Program, error) {
	if err := spareDescriptors(); err != nil {
		return nil, err
	}
	program, err := bpf.Load()
	if err != nil {
		return nil, explainLoad(err)
	}
	return program, nil
}

// LookupGroup returns the id of a group given by name or number, and -1 for none.
func LookupGroup(group string) (int, error) {
	if group == "" {
		return -1, nil
	}
	id := group
	if g, err := user.LookupGroup(group); err == nil {
		id = g.Gid
	}
	gid, err := strconv.ParseUint(id, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("there is no group %q: create it with groupadd, or give its number", group)
	}
	return int(gid), nil
}

// run follows the interface until there is a reason to end.
func (a *Agent) run() {
	a.wakeWatchers()
	a.err = a.follow()

	a.detach()
	close(a.detached)
	a.server.Close()
	if a.cfg.embedded {
		a.wakeWatchers() // another endpoint may now attach
	}
	a.release()
	close(a.done)
}

func (a *Agent) release() {
	a.links.Close()
	a.ipsec.monitor.Close()
	a.nftables.monitor.Close()
	if a.program != nil {
		a.program.Close()
	}
	a.charges.close()
	a.namespace.Close()
}

func (a *Agent) end(reason error) {
	select {
	case a.stop <- reason:
	default:
	}
}

func (a *Agent) wakeWatchers() {
	if err := a.namespace.Do(wakeWatchers); err != nil {
		a.cfg.Logger.Warn("running programs were not told of the change", "error", err)
	}
}

// Close detaches the program and ends every lease. It may be called again.
func (a *Agent) Close() {
	a.end(nil)
	<-a.done
}

// Done is closed once the agent has ended.
func (a *Agent) Done() <-chan struct{} { return a.done }

// Err waits for the agent's end, and says why it came if nobody asked for it.
func (a *Agent) Err() error {
	<-a.done
	return a.err
}
