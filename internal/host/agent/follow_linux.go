package agent

import (
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
)

// retryInterval is how often tables that could not be read are tried again.
const retryInterval = time.Second

var errInterfaceGone = errors.New("the interface is gone")

// follow keeps the agent up to date with the kernel, until there is a reason to end.
func (a *Agent) follow() error {
	for failed := false; ; {
		var policies <-chan struct{}
		var retry <-chan time.Time
		a.mu.Lock()
		before := a.device
		if a.ipsec.monitor != nil {
			policies = a.ipsec.monitor.C
		}
		if failed || a.policyErr != nil {
			retry = time.After(retryInterval)
		}
		a.mu.Unlock()
		select {
		case reason := <-a.stop:
			return reason
		case <-a.links.C:
		case <-a.nftables.changes():
		case <-policies:
		case <-a.recheck:
		case <-retry:
		}
		err := a.namespace.Do(a.refresh)
		if errors.Is(err, errInterfaceGone) {
			return err
		}
		a.mu.Lock()
		if err != nil {
			// Nobody may bypass rules that the agent cannot see.
			for l := range a.leases {
				a.revoke(l)
			}
		}
		better := a.device.Queues > before.Queues || a.device.Up && !before.Up
		a.mu.Unlock()
		switch {
		case err != nil && !failed:
			a.cfg.Logger.Warn("programs use kernel UDP until the interface can be inspected again", "error", explain(err))
		case err == nil && (failed || better):
			a.wakeWatchers()
		}
		failed = err != nil
	}
}

// refresh brings the program's tables and the leases up to date with the kernel's.
func (a *Agent) refresh() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	// Policies come first: reading them waits for no lock that a slow driver may hold.
	couldRead := a.policyErr == nil
	a.rules.Policies, a.rules.AllPolicies, a.policyErr = a.ipsec.read()
	if couldRead && a.policyErr != nil {
		a.cfg.Logger.Warn("programs use kernel UDP", "why", a.rules.AllPolicies)
	}
	if couldRead != (a.policyErr == nil) {
		a.refreshSoon() // follow must start its retries, or take up a new monitor
	}
	a.revokeOutdated()

	link, err := netlink.LinkByIndex(a.ifindex)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return refuse(errInterfaceGone, "the interface %s is gone", a.device.Name)
	}
	if err != nil {
		return fmt.Errorf("inspect %s: %w", a.device.Name, err)
	}
	a.device = describe(link)
	chains, err := a.nftables.read(a.device.Name)
	if err != nil {
		return err
	}
	qdiscs, err := readQdiscs(link)
	qdiscs = qdiscs.or(chains)
	if err != nil {
		return err
	}
	if a.tcx, err = readTCX(a.device, a.program.TCID()); err != nil {
		return err
	}
	a.rules.TC, a.tcxRead = qdiscs.or(a.tcx), time.Now()
	if a.attachment.mode == TC && !a.ended {
		if err := a.runLast(); err != nil {
			return refuse(ErrUnsupported, "attach a tc program to %s: %v", a.device.Name, err)
		}
		// Its clients send by the kernel, and it skips nothing.
		a.rules.TC = trafficControl{Shared: a.rules.TC.Ingress != "" || a.tcx.Shared}
	}
	a.revokeOutdated()
	return nil
}

// revokeOutdated ends the leases whose next claim gets other rules or larger buffers. The caller holds mu.
func (a *Agent) revokeOutdated() {
	for l := range a.leases {
		if !l.rules.equal(a.rules.forPort(l.binding)) || l.wanted > 0 && l.shape.outgrown(a.device) {
			a.revoke(l)
		}
	}
}

// pollTCX looks for a change in the tcx programs, once in a while however many leases ask.
func (a *Agent) pollTCX() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if time.Since(a.tcxRead) < heartbeatInterval/2 {
		return
	}
	var now trafficControl
	err := a.namespace.Do(func() (err error) {
		now, err = readTCX(a.device, a.program.TCID())
		return err
	})
	if a.tcxRead = time.Now(); err != nil || now != a.tcx {
		a.refreshSoon()
	}
}

func (a *Agent) refreshSoon() {
	select {
	case a.recheck <- struct{}{}:
	default:
	}
}
