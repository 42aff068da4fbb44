//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
)

// The testbed holds the namespaces in which rows run.
type testbed struct {
	options
	cores    []int
	networks map[topology]*lab.Network
	// current is how network is set up, and agents hold the program if it is attached.
	current        setup
	network        *lab.Network
	server, client side
	agents         []*lab.Job
	trials         int
	// loads holds otherLoad before each round.
	loads []float64
}

// A side is a host, and the core of whatever is pinned there.
type side struct {
	*lab.Host
	name string
	core int
}

// A topology is how the hosts are joined. The first host is the server's.
type topology int

const (
	vethPair topology = iota
	// bridged gives each fan-in client a host, and so an AF_XDP queue, of its own.
	bridged
	// delayed is two hosts with a round trip of longRoundTrip.
	delayed
	// oneHost has both sides in one namespace.
	oneHost
)

const (
	standardMTU   = 1500
	longRoundTrip = 40 * time.Millisecond
)

type setup struct {
	topology topology
	// agent is the xfab command that attaches the program, or empty for none.
	agent, flags string
	mtu          int
}

func newTestbed(o options) (*testbed, error) {
	b := &testbed{options: o, networks: map[topology]*lab.Network{}}
	cores, err := lab.CPUs()
	if err != nil {
		return nil, err
	}
	if len(cores) < 2 {
		return nil, errors.New("each side needs a core, and this process may use only one")
	}
	b.cores = cores[:2]
	if o.profile {
		profiles := filepath.Join(o.out, "profiles")
		if err := errors.Join(os.RemoveAll(profiles), os.MkdirAll(profiles, 0o777)); err != nil {
			return nil, err
		}
	}
	return b, b.use(vethPair) // fails early without root
}

func (b *testbed) close() {
	b.detach()
	for _, network := range b.networks {
		network.Close()
	}
}

func (b *testbed) detach() {
	for _, agent := range b.agents {
		agent.Stop(time.Second) // so that a tc program is gone afterwards
	}
	b.agents, b.current = nil, setup{}
}

// use makes a topology the current one, and builds it the first time.
func (b *testbed) use(t topology) (err error) {
	network := b.networks[t]
	switch {
	case network != nil:
	case t == bridged:
		if network, err = lab.NewBridged(1+fanInClients, lab.LinkOptions{}); err == nil {
			// The bridge stands for a switch, and should not filter. Without br_netfilter it does not.
			_ = network.Middle.Sysctl("net.bridge.bridge-nf-call-iptables", "0")
		}
	case t == delayed:
		network, err = lab.NewDelayed(scaled(b.options, longRoundTrip))
	default:
		network, err = lab.NewPair(lab.LinkOptions{})
	}
	if err != nil {
		return err
	}
	b.networks[t], b.network = network, network
	b.server, b.client = side{network.Hosts[0], "server", b.cores[0]}, side{network.Hosts[1], "client", b.cores[1]}
	if t == oneHost {
		b.client.Host = b.server.Host
	}
	return nil
}

func (b *testbed) arrange(ctx context.Context, want setup) error {
	// Without an agent there is still the last row's program to wait for: the bare link brings one.
	if want == b.current && want.agent != "" {
		return nil
	}
	b.detach()
	if err := b.use(want.topology); err != nil {
		return err
	}
	for _, host := range b.network.Hosts {
		if err := cmp.Or(awaitNoProgram(ctx, host), host.SetMTU(lab.Interface, want.mtu)); err != nil {
			return err
		}
		if want.agent == "" {
			continue
		}
		agent, err := lab.StartJob(host.Namespace, exec.Command(want.agent, strings.Fields("up --foreground "+lab.Interface+want.flags)...), lab.StartOptions{})
		if err != nil {
			return err
		}
		b.agents = append(b.agents, agent)
	}
	for _, agent := range b.agents {
		if _, err := agent.Line(ctx); err != nil { // it speaks once it is ready
			return err
		}
	}
	b.current = want
	return nil
}

func awaitNoProgram(ctx context.Context, host *lab.Host) error {
	return await(ctx, "the XDP program to be detached", func() (bool, error) {
		link, err := host.Netlink.LinkByName(lab.Interface)
		return err == nil && (link.Attrs().Xdp == nil || !link.Attrs().Xdp.Attached), err
	})
}

func await(ctx context.Context, what string, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, ctx.Err())
		}
	}
}
