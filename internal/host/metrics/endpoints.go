package metrics

import (
	"strconv"

	"github.com/xfab-io/xfab/internal/host/status"
)

// Emit emits the metrics of all, which are endpoints with their services.
func (x *Endpoints) Emit(m Series, all []status.Endpoint) {
	endpoints := status.Fold(all)
	labels := x.label(endpoints)
	of := func(e status.Endpoint) Series {
		id := labels[e.ID].shown
		return m.With("name", id.name).With("addr", id.addr).With("uid", strconv.Itoa(id.uid))
	}
	for _, e := range endpoints {
		m := of(e)
		m.Emit("endpoint_pid", float64(e.PID), "The endpoint's process id.")
		const answers = "Whether the endpoint's process answered."
		if e.Error != "" {
			m.Emit("endpoint_up", 0, answers)
			continue
		}
		m.Emit("endpoint_up", 1, answers)
		m.Emit("endpoint_regions", float64(e.Regions), "Open regions.")
		m.Emit("endpoint_buffered_bytes", float64(e.Buffered), "The part of the budget in use.")
		emitWork(m, "endpoint", e)
		emitWaiting(m, e)
		emitPeers(m, e)
		emitPackets(m, e)
	}
	for _, s := range all {
		if s.Service {
			emitWork(of(s).With("service", s.ServiceName()), "service", s)
		}
	}
}

// emitWork emits what both an endpoint and a service have.
func emitWork(m Series, of string, e status.Endpoint) {
	m.Emit(of+"_peers", float64(len(e.Peers)), "Connected peers.")
	inAndOut := func(name string, in, out uint64, help string) {
		m.With("direction", "in").Emit(of+name, float64(in), help)
		m.With("direction", "out").Emit(of+name, float64(out), help)
	}
	inAndOut("_messages_total", e.MessagesReceived, e.MessagesSent, "Messages.")
	inAndOut("_accesses_total", e.Served, e.Accesses, "Reads, writes and atomics: served to peers (in) and started here (out).")
	inAndOut("_bytes_total", e.BytesReceived, e.BytesSent, "Bytes of messages, reads and writes, whichever side started them.")
}

func emitWaiting(m Series, e status.Endpoint) {
	m.Emit("endpoint_pending_operations", float64(e.Pending), "Operations that have not ended.")
	m.Emit("endpoint_oldest_pending_seconds", e.PendingSeconds(), "Age of the oldest pending operation.")
	m.Emit("endpoint_unreceived_messages", float64(e.Unreceived), "Messages that have arrived and await a receive.")
	m.Emit("endpoint_oldest_unreceived_seconds", e.UnreceivedSeconds, "Age of the oldest unreceived message.")
	m.Emit("endpoint_credit_stalls_total", float64(e.CreditStalls), "Times that sending waited for a slow receiver.")
	var in, out float64
	for _, p := range e.Peers {
		if p.HoldsUp != nil {
			in = max(in, p.HoldsUp.AgeSeconds)
		}
		if p.HeldUp != nil {
			out = max(out, p.HeldUp.AgeSeconds)
		}
	}
	const backlog = "Age of the oldest unreceived message that holds up a peer (in) or this side (out)."
	m.With("direction", "in").Emit("endpoint_backlog_seconds", in, backlog)
	m.With("direction", "out").Emit("endpoint_backlog_seconds", out, backlog)
}

func emitPeers(m Series, e status.Endpoint) {
	var silence float64
	for _, p := range e.Peers {
		silence = max(silence, p.SilenceSeconds)
	}
	m.Emit("endpoint_longest_silence_seconds", silence, "Time since the quietest peer was heard.")
	if times := e.RoundTrips(); len(times) > 0 {
		for peer, i := range map[string]int{"fastest": 0, "median": len(times) / 2, "slowest": len(times) - 1} {
			m.With("peer", peer).Emit("endpoint_round_trip_seconds", times[i], "Round-trip time to a peer.")
		}
	}
	send, receive, bulk := e.Paths()
	for use, paths := range map[string]map[string]uint64{"send": send, "receive": receive, "bulk": bulk} {
		for path, n := range paths {
			m.With("use", use).With("path", path).Emit("endpoint_path_peers", float64(n), "Peers, by what carries their traffic.")
		}
	}
	for cause, n := range e.Lost {
		m.With("cause", cause).Emit("endpoint_lost_peers_total", float64(n), "Peers that were lost.")
	}
}

func emitPackets(m Series, e status.Endpoint) {
	for direction, links := range map[string]map[string]uint64{
		"in":  {"xdp": e.ReceivedXDP, "ring": e.ReceivedRing, "kernel": e.ReceivedKernel, "shm": e.ReceivedSHM, "tcp": e.ReceivedTCP},
		"out": {"xdp": e.SentXDP, "kernel": e.SentKernel, "shm": e.SentSHM, "tcp": e.SentTCP},
	} {
		for link, n := range links {
			m.With("direction", direction).With("link", link).Emit("endpoint_packets_total", float64(n), "Packets, by the link that carried them.")
		}
	}
	const direct = "Accesses that needed nothing of the owner's process: the XDP program or shared memory served them."
	m.With("direction", "in").Emit("endpoint_direct_accesses_total", float64(e.ServedDirect), direct)
	m.With("direction", "out").Emit("endpoint_direct_accesses_total", float64(e.Direct), direct)
	m.Emit("endpoint_retransmits_total", float64(e.Retransmits), "Packets sent again.")
	for reason, n := range e.Drops {
		m.With("reason", reason).Emit("endpoint_drops_total", float64(n), "Packets discarded.")
	}
}
