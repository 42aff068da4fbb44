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
	cores []int
	// sites lasts for the whole run, so rows with and without a program can alternate at no cost.
	sites map[setup]*site
	// network is the current row's.
	network        *lab.Network
	server, client side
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
	_ topology = iota // one veth pair
	// bridged gives each fan-in client a host, and so an AF_XDP queue, of its own.
	bridged
	// delayed is two hosts with a round trip of longRoundTrip.
	delayed
	// oneHost has both sides in one namespace.
	oneHost
	// equalRails and unequalRails join two hosts by two veth pairs of limited rates.
	equalRails
	unequalRails
)

const (
	standardMTU   = 1500
	longRoundTrip = 40 * time.Millisecond
)

type setup struct {
	topology topology
	// agent is the xfab command that attaches the program, or empty for none.
	agent, flags string
}

// A site is the network of one setup, and the agents that hold its programs.
type site struct {
	network *lab.Network
	agents  []*lab.Job
}

func newTestbed(ctx context.Context, o options) (*testbed, error) {
	b := &testbed{options: o, sites: map[setup]*site{}}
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
	return b, b.arrange(ctx, setup{}) // fails early without root
}

func (b *testbed) close() {
	for _, s := range b.sites {
		s.close()
	}
}

func (s *site) close() {
	for _, agent := range s.agents {
		agent.Stop(time.Second)
	}
	s.network.Close()
}

// arrange makes a setup the current one, and builds it the first time.
func (b *testbed) arrange(ctx context.Context, want setup) error {
	if b.sites[want] == nil {
		network, err := b.newNetwork(want.topology)
		if err != nil {
			return err
		}
		s := &site{network: network}
		if err := s.startAgents(ctx, want); err != nil {
			s.close()
			return err
		}
		b.sites[want] = s
	}
	b.network = b.sites[want].network
	b.server, b.client = side{b.network.Hosts[0], "server", b.cores[0]}, side{b.network.Hosts[1], "client", b.cores[1]}
	if want.topology == oneHost {
		b.client.Host = b.server.Host
	}
	if want.agent != "" {
		return nil
	}
	// The bare link brings a program of its own, which may outlast its row.
	return cmp.Or(awaitNoProgram(ctx, b.server.Host), awaitNoProgram(ctx, b.client.Host))
}

func (b *testbed) newNetwork(t topology) (*lab.Network, error) {
	switch t {
	case bridged:
		network, err := lab.NewBridged(1+fanInClients, lab.LinkOptions{})
		if err == nil {
			// The bridge stands for a switch, and should not filter. Without br_netfilter it does not.
			_ = network.Middle.Sysctl("net.bridge.bridge-nf-call-iptables", "0")
		}
		return network, err
	case delayed:
		return lab.NewDelayed(scaled(b.options, longRoundTrip))
	case equalRails:
		return newRails(railRate)
	case unequalRails:
		return newRails(slowRailRate)
	}
	return lab.NewPair(lab.LinkOptions{})
}

func (s *site) startAgents(ctx context.Context, want setup) error {
	if want.agent == "" {
		return nil
	}
	for _, host := range s.network.Hosts {
		agent, err := lab.StartJob(host.Namespace, exec.Command(want.agent, strings.Fields("up --foreground "+lab.Interface+want.flags)...), lab.StartOptions{})
		if err != nil {
			return err
		}
		s.agents = append(s.agents, agent)
	}
	for _, agent := range s.agents {
		if _, err := agent.Line(ctx); err != nil { // it speaks once it is ready
			return err
		}
	}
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
