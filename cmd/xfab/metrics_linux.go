package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/spf13/cobra"
	"golang.org/x/net/netutil"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/host/metrics"
	"github.com/xfab-io/xfab/internal/host/status"
)

func init() { commands = append(commands, newMetricsCommand) }

const (
	// maxScrapers bounds the connections, so that they cannot use up the agent's descriptors.
	maxScrapers   = 32
	scrapeTimeout = 15 * time.Second
)

func newMetricsCommand() *cobra.Command {
	var addr string
	cmd := &cobra.Command{
		Use:   "metrics",
		Short: "Print or serve Prometheus metrics",
		Long: `Gives the metrics of the agents and the endpoints in this network namespace, and
needs no agent itself. Root gets every endpoint, and anyone else their own.
--listen serves them to anyone who can reach it.`,
		Example: `  xfab metrics
  xfab metrics --listen localhost:9640`,
		Args:              noArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.Flags().Changed("listen") {
				return printMetrics(cmd.OutOrStdout())
			}
			if err := checkMetricsAddr("listen", addr); err != nil {
				return err
			}
			listener, err := listenForMetrics("listen", addr)
			if err != nil {
				return err
			}
			defer context.AfterFunc(cmd.Context(), func() { listener.Close() })()
			fmt.Fprintf(cmd.OutOrStdout(), "serving http://%s/metrics until stopped\n", listener.Addr())
			err = serveMetrics(listener, func() []agent.Status {
				agents, _ := agent.List() // those that answer
				return agents
			})
			if cmd.Context().Err() != nil {
				return nil
			}
			return err
		},
	}
	cmd.Flags().StringVar(&addr, "listen", "", "serve them at http://`ADDR`/metrics until stopped")
	_ = cmd.RegisterFlagCompletionFunc("listen", cobra.NoFileCompletions) // the flag exists
	return cmd
}

func checkMetricsAddr(flag, addr string) error {
	_, port, err := net.SplitHostPort(addr)
	if _, portErr := net.LookupPort("tcp", port); err != nil || portErr != nil || port == "" {
		return usagef("--%s %q: give HOST:PORT, such as localhost:9640, or :PORT for every address", flag, addr)
	}
	return nil
}

func listenForMetrics(flag, addr string) (net.Listener, error) {
	listener, err := net.Listen("tcp", addr)
	if err == nil {
		return listener, nil
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return nil, fmt.Errorf("--%s %q: %w: choose a free port at an address of this host", flag, addr, err)
}

func printMetrics(out io.Writer) error {
	h, missing := collectStatus()
	families, err := metrics.Source(func(m metrics.Series) { h.emit(m, new(metrics.Endpoints)) }).Registry().Gather()
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(out, family); err != nil {
			return err
		}
	}
	return errors.Join(missing, err)
}

// serveMetrics returns when the listener is closed.
func serveMetrics(listener net.Listener, agents func() []agent.Status) error {
	var labels metrics.Endpoints
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics.Source(func(m metrics.Series) {
		endpoints, _ := status.Collect() // the agents' figures are still worth having
		hostStatus{Interfaces: agents(), Endpoints: endpoints}.emit(m, &labels)
	}).Handler())
	server := http.Server{Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout}
	return server.Serve(netutil.LimitListener(listener, maxScrapers))
}

// statusOfRunning describes those of the agents that have not ended.
func statusOfRunning(agents []*agent.Agent) (all []agent.Status) {
	for _, a := range agents {
		select {
		case <-a.Done():
		default:
			all = append(all, a.Status())
		}
	}
	return all
}

func (h hostStatus) emit(m metrics.Series, labels *metrics.Endpoints) {
	for _, s := range h.Interfaces {
		emitAgent(m.With("interface", s.Interface), s)
	}
	labels.Emit(m, h.Endpoints)
}

func emitAgent(m metrics.Series, s agent.Status) {
	m.With("mode", s.Mode).With("driver", s.Driver).Emit("agent_info", 1, "The agent's attach mode and driver.")
	m.Emit("agent_queues", float64(s.Queues), "Receive queues of the interface.")
	m.Emit("agent_queues_held", float64(len(s.Owners)), "Receive queues that endpoints hold.")
	m.Emit("agent_rings", float64(len(s.Rings)), "Rings that endpoints hold.")
	m.Emit("agent_claims_total", float64(s.Claims), "Requests for sockets that were granted.")
	m.Emit("agent_refusals_total", float64(s.Refusals), "Requests for sockets that were refused.")
	for _, c := range frameCounts(s) {
		m.With("outcome", c.name).Emit("xdp_frames_total", float64(c.n), "Frames that the program saw. All but redirected, ring and answered went to the kernel.")
	}
	for _, o := range s.Owners {
		if !o.Hidden {
			m := m.With("queue", strconv.Itoa(o.Queue))
			m.Emit("queue_dropped_total", float64(o.Dropped), "Packets that found the queue's present socket full.")
			m.Emit("queue_locked_bytes", float64(o.Locked), "Memory that the queue's socket locks.")
		}
	}
}
