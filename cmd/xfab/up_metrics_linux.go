package main

import (
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/host/status"
)

const (
	// maxScrapers bounds the connections, so that they cannot use up the agent's descriptors.
	maxScrapers = 32
	// maxScrapes bounds those served at once, since each holds every endpoint's answer.
	maxScrapes    = 4
	scrapeTimeout = 15 * time.Second
)

// serveMetrics returns when the listener is closed.
func serveMetrics(listener net.Listener, agents ...*agent.Agent) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(agents))
	mux := http.NewServeMux()
	// One process's nonsense must not hide the others' figures.
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes}))
	server := http.Server{Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout}
	_ = server.Serve(netutil.LimitListener(listener, maxScrapers))
}

type collector []*agent.Agent

// Describe is empty, since the series come and go with the endpoints.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, a := range c {
		select {
		case <-a.Done():
		default:
			agentMetrics(series{out: out}, a.Status())
		}
	}
	endpoints, _ := status.Collect() // the agent's own figures are still worth having
	for _, e := range foldServices(endpoints) {
		endpointMetrics(series{out: out}, e)
	}
}

// foldServices counts services with their endpoint, since many may share an address.
func foldServices(all []status.Endpoint) (endpoints []status.Endpoint) {
	for _, s := range all {
		if !s.Service || len(endpoints) == 0 || endpoints[len(endpoints)-1].PID != s.PID {
			endpoints = append(endpoints, s)
			continue
		}
		e := &endpoints[len(endpoints)-1]
		e.Peers = append(e.Peers, s.Peers...)
		e.MessagesSent += s.MessagesSent
		e.MessagesReceived += s.MessagesReceived
		e.CreditStalls += s.CreditStalls
		e.Pending += s.Pending
		if pendingAge(s.Activity) > pendingAge(e.Activity) {
			e.Oldest = s.Oldest
		}
	}
	return endpoints
}

// series emits metrics that share some labels.
type series struct {
	out           chan<- prometheus.Metric
	names, values []string
}

func (s series) with(name, value string) series {
	n := len(s.names)
	return series{s.out, append(s.names[:n:n], name), append(s.values[:n:n], strings.ToValidUTF8(value, "?"))}
}

// emit makes a counter of a name that ends in "_total", and a gauge of any other.
func (s series) emit(name string, value float64, help string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc("xfab_"+name, help, s.names, nil), kind, value, s.values...)
}

func agentMetrics(m series, s agent.Status) {
	m = m.with("interface", s.Interface)
	m.with("mode", s.Mode).with("driver", s.Driver).emit("agent_info", 1, "The agent's attach mode and driver.")
	m.emit("agent_queues", float64(s.Queues), "Receive queues of the interface.")
	m.emit("agent_queues_held", float64(len(s.Owners)), "Receive queues that endpoints hold.")
	m.emit("agent_rings", float64(len(s.Rings)), "Rings that endpoints hold.")
	m.emit("agent_claims_total", float64(s.Claims), "Requests for sockets that were granted.")
	m.emit("agent_refusals_total", float64(s.Refusals), "Requests for sockets that were refused.")
	for _, c := range frameCounts(s) {
		m.with("outcome", c.name).emit("xdp_frames_total", float64(c.n), "Frames that the program saw. All but redirected, ring and answered went to the kernel.")
	}
	for _, o := range s.Owners {
		m := m.with("queue", strconv.Itoa(o.Queue))
		m.emit("queue_dropped_total", float64(o.Dropped), "Packets that found the queue's present socket full.")
		m.emit("queue_locked_bytes", float64(o.Locked), "Memory that the queue's socket locks.")
	}
}

func endpointMetrics(m series, e status.Endpoint) {
	m = m.with("pid", strconv.Itoa(e.PID)).with("addr", e.Addr)
	const answers = "Whether the endpoint's process answered."
	if e.Error != "" {
		m.emit("endpoint_up", 0, answers)
		return
	}
	m.emit("endpoint_up", 1, answers)
	var silence float64
	for _, p := range e.Peers {
		silence = max(silence, p.SilenceSeconds)
	}
	m.emit("endpoint_peers", float64(len(e.Peers)), "Connected peers.")
	m.emit("endpoint_pending_operations", float64(e.Pending), "Operations that have not ended.")
	m.emit("endpoint_oldest_pending_seconds", pendingAge(e.Activity), "Age of the oldest pending operation.")
	m.emit("endpoint_longest_silence_seconds", silence, "Time since the quietest peer was heard.")
	m.emit("endpoint_credit_stalls_total", float64(e.CreditStalls), "Times that sending waited for a slow receiver.")
	in, out := m.with("direction", "in"), m.with("direction", "out")
	const messages, packets = "Messages.", "Packets, by the link that carried them."
	in.emit("endpoint_messages_total", float64(e.MessagesReceived), messages)
	out.emit("endpoint_messages_total", float64(e.MessagesSent), messages)
	in.with("link", "xdp").emit("endpoint_packets_total", float64(e.ReceivedXDP), packets)
	in.with("link", "ring").emit("endpoint_packets_total", float64(e.ReceivedRing), packets)
	in.with("link", "kernel").emit("endpoint_packets_total", float64(e.ReceivedKernel), packets)
	in.with("link", "shm").emit("endpoint_packets_total", float64(e.ReceivedSHM), packets)
	out.with("link", "shm").emit("endpoint_packets_total", float64(e.SentSHM), packets)
	out.with("link", "xdp").emit("endpoint_packets_total", float64(e.SentXDP), packets)
	out.with("link", "kernel").emit("endpoint_packets_total", float64(e.SentKernel), packets)
	m.emit("endpoint_retransmits_total", float64(e.Retransmits), "Packets sent again.")
	m.emit("endpoint_buffered_bytes", float64(e.Buffered), "The part of the budget in use.")
	for reason, n := range e.Drops {
		m.with("reason", reason).emit("endpoint_drops_total", float64(n), "Packets discarded.")
	}
}
