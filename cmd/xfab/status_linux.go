package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/host/status"
)

func init() { commands = append(commands, newStatusCommand) }

// shownPeers is how many of an endpoint's peers the table holds without --all.
const shownPeers = 20

// hostStatus is what "xfab status --json" prints.
type hostStatus struct {
	Version    int               `json:"version"`
	Interfaces []agent.Status    `json:"interfaces"`
	Endpoints  []status.Endpoint `json:"endpoints"`
}

func newStatusCommand() *cobra.Command {
	var asJSON, all, watching bool
	interval := time.Second
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show interfaces, endpoints, peers and what they wait for",
		Long: `Shows the agents and the endpoints in this network namespace. Root sees every
endpoint, and anyone else their own. A peer that is stuck comes first: one with
a backlog of unreceived messages, then by oldest pending operation and by silence.`,
		Example: `  xfab status
  sudo xfab status --all
  xfab status --watch
  xfab status --json | jq '.endpoints[].peers[] | select(.oldest.age_s > 1)'`,
		Args:              noArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if watching || cmd.Flags().Changed("interval") {
				return watch(cmd.Context(), cmd.OutOrStdout(), interval, asJSON)
			}
			// An agent that does not answer is reported after all that did.
			h, err := collectStatus()
			switch {
			case h.Endpoints == nil:
				return err
			case asJSON:
				return cmp.Or(json.NewEncoder(cmd.OutOrStdout()).Encode(h), err)
			}
			h.print(cmd.OutOrStdout(), all)
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object, with every peer")
	cmd.Flags().BoolVar(&all, "all", false, fmt.Sprintf("show every peer, not the first %d of each endpoint", shownPeers))
	cmd.Flags().BoolVarP(&watching, "watch", "w", false, "show each endpoint's rates until stopped; with --json, an object each time")
	cmd.Flags().Func("interval", "watch, with this `TIME` between updates (default 1s)", timeFrom(&interval, leastInterval))
	_ = cmd.RegisterFlagCompletionFunc("interval", cobra.NoFileCompletions) // the flag exists
	return cmd
}

// collectStatus may return a part with its error. That has nil Endpoints if they could not be listed.
func collectStatus() (hostStatus, error) {
	endpoints, err := status.Collect()
	if err != nil {
		return hostStatus{}, err
	}
	return withAgents(endpoints)
}

func withAgents(endpoints []status.Endpoint) (hostStatus, error) {
	agents, err := agent.List()
	return hostStatus{Version: 1, Interfaces: append([]agent.Status{}, agents...), Endpoints: endpoints}, err
}

func noEndpoint() string {
	if os.Geteuid() == 0 {
		return "No endpoint is open."
	}
	return "You have no endpoint open; root sees other users'."
}

func (h hostStatus) print(out io.Writer, all bool) {
	if len(h.Interfaces) == 0 {
		fmt.Fprintln(out, "No agent answers here; 'xfab up' lists the interfaces.")
	}
	for i, s := range h.Interfaces {
		if i > 0 {
			fmt.Fprintln(out)
		}
		printInterface(out, s)
	}
	if len(h.Endpoints) == 0 {
		fmt.Fprintln(out, "\n"+noEndpoint())
	}
	for _, e := range h.Endpoints {
		if e.Service {
			printService(out, e, all)
			continue
		}
		fmt.Fprintln(out)
		printEndpoint(out, e, all)
	}
}

type namedCount struct {
	name string
	n    uint64
}

func frameCounts(s agent.Status) []namedCount {
	p := s.Packets
	return []namedCount{
		{"redirected", p.Redirected}, {"ring", p.Ring}, {"answered", p.Answered}, {"ring_full", p.RingFull}, {"kernel_lane", p.KernelLane}, {"unclaimed", p.Unclaimed},
		{"unleased", p.Unleased}, {"too_long", p.TooLong}, {"other_host", p.OtherHost}, {"foreign", p.Foreign},
	}
}

func sortedCounts(byName map[string]uint64) (counts []namedCount) {
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		counts = append(counts, namedCount{name, byName[name]})
	}
	return counts
}

func joinCounts(counts []namedCount) string {
	var parts []string
	for _, c := range counts {
		if c.n > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", c.n, oneLine(c.name)))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

func printInterface(out io.Writer, s agent.Status) {
	holder := "agent"
	if s.Embedded {
		holder = "attached by process"
	}
	fmt.Fprintf(out, "%s (%s, MTU %d): %s mode, %s %d, serves %s\n",
		bold.paint(out, oneLine(s.Interface)), oneLine(s.Driver), s.MTU, oneLine(s.Mode), holder, s.PID, served(s))
	if err := s.Mismatch(); err != nil {
		fmt.Fprintf(out, "  version   %s\n", oneLine(err.Error()))
	}
	fmt.Fprintf(out, "  frames    %s\n", joinCounts(frameCounts(s)))
	if s.Mode != agent.TC {
		fmt.Fprintf(out, "  queues    %d of %d held\n", len(s.Owners), s.Queues)
	}
	if len(s.Owners) > 0 {
		printOwners(out, s.Owners)
	}
	if len(s.Rings) > 0 {
		printRings(out, s.Rings)
	}
	fmt.Fprintf(out, "  mode      %s\n", oneLine(s.Why))
	reasons := []agent.CopyReason{s.CopyWhy}
	for _, o := range s.Owners {
		reasons = append(reasons, o.CopyWhy)
	}
	for i, why := range reasons {
		if why != "" && slices.Index(reasons, why) == i {
			fmt.Fprintf(out, "  copying   %s\n", oneLine(string(why)))
		}
	}
}

func printOwners(out io.Writer, owners []agent.Owner) {
	table := newTable(out)
	fmt.Fprintln(table, "  QUEUE\tPROCESS\tUSER\tADDRESS\tZERO-COPY\tDROPPED")
	for _, o := range owners {
		if o.Hidden {
			fmt.Fprintf(table, "  %d\t-\tanother\t-\t-\t-\n", o.Queue)
			continue
		}
		zeroCopy := "no"
		if o.ZeroCopy {
			zeroCopy = "yes"
		}
		fmt.Fprintf(table, "  %d\t%d\t%s\t%s\t%s\t%d\n", o.Queue, o.PID, userName(o.UID), oneLine(o.Addr), zeroCopy, o.Dropped)
	}
	table.Flush()
}

func printRings(out io.Writer, rings []agent.RingOwner) {
	table := newTable(out)
	fmt.Fprintln(table, "  RING\tPROCESS\tUSER\tADDRESS\tOVERFLOWS")
	for _, o := range rings {
		if o.Hidden {
			fmt.Fprintln(table, "  -\t-\tanother\t-\t-")
		} else {
			fmt.Fprintf(table, "  %d KiB\t%d\t%s\t%s\t%d\n", o.Locked>>10, o.PID, userName(o.UID), oneLine(o.Addr), o.Overflows)
		}
	}
	table.Flush()
}

func userName(uid int) string {
	if u, err := user.LookupId(strconv.Itoa(uid)); err == nil {
		return oneLine(u.Username)
	}
	return strconv.Itoa(uid)
}

func printEndpoint(out io.Writer, e status.Endpoint, all bool) {
	process := fmt.Sprintf("process %d (%s) of %s", e.PID, oneLine(e.Command), userName(e.UID))
	if e.Error != "" {
		fmt.Fprintf(out, "%s: %s\n", bold.paint(out, process), oneLine(e.Error))
		return
	}
	fmt.Fprintf(out, "%s at %s: %s, back end %s, %s, %s\n", bold.paint(out, oneLine(e.Name)), oneLine(e.Addr), process, oneLine(e.Backend),
		plural(len(e.Peers), "peer"), plural(e.Regions, "region"))
	fmt.Fprintf(out, "  packets   xdp %d out, %d in; ring %d in; kernel %d out, %d in; %d sent again\n", e.SentXDP, e.ReceivedXDP, e.ReceivedRing, e.SentKernel, e.ReceivedKernel, e.Retransmits)
	if e.SentSHM+e.ReceivedSHM > 0 {
		fmt.Fprintf(out, "  records   shm %d out, %d in\n", e.SentSHM, e.ReceivedSHM)
	}
	if e.SentTCP+e.ReceivedTCP > 0 {
		fmt.Fprintf(out, "  chunks    tcp %d out, %d in\n", e.SentTCP, e.ReceivedTCP)
	}
	fmt.Fprintf(out, "  drops     %s\n", joinCounts(sortedCounts(e.Drops)))
	fmt.Fprintf(out, "  lost      %s\n", joinCounts(sortedCounts(e.Lost)))
	printActivity(out, e, all)
}

// printService indents a service under its endpoint.
func printService(out io.Writer, s status.Endpoint, all bool) {
	fmt.Fprintf(out, "  service   %s, %s\n", bold.paint(out, oneLine(s.ServiceName())), plural(len(s.Peers), "peer"))
	var lines strings.Builder
	printActivity(&lines, s, all)
	for line := range strings.Lines(lines.String()) {
		fmt.Fprint(out, "  ", line)
	}
}

func printActivity(out io.Writer, e status.Endpoint, all bool) {
	fmt.Fprintf(out, "  messages  %d out, %d in, %d unreceived", e.MessagesSent, e.MessagesReceived, e.Unreceived)
	if e.Unreceived > 0 {
		fmt.Fprintf(out, ", the oldest for %s", roughly(e.UnreceivedSeconds))
	}
	fmt.Fprintf(out, "\n  accesses  %d out, %d served", e.Accesses, e.Served)
	if e.ServedDirect > 0 {
		fmt.Fprintf(out, ", %d of them by XDP or shared memory alone", e.ServedDirect)
	}
	fmt.Fprintf(out, "\n  bytes     %sB out, %sB in\n", scaled(float64(e.BytesSent)), scaled(float64(e.BytesReceived)))
	if e.Oldest != nil {
		fmt.Fprintf(out, "  pending   %d; the oldest, with %s: %s\n", e.Pending, oneLine(cmp.Or(e.Oldest.Peer, "any peer")), describeOperation(e.Oldest))
	}
	if len(e.Peers) > 0 {
		send, receive, bulk := e.Paths()
		fmt.Fprintf(out, "  paths     out %s; in %s; bulk %s\n", joinCounts(sortedCounts(send)), joinCounts(sortedCounts(receive)), joinCounts(sortedCounts(bulk)))
		printPeers(out, e.Peers, all)
	}
}

func printPeers(out io.Writer, peers []status.Peer, all bool) {
	peers = slices.SortedStableFunc(slices.Values(peers), func(a, b status.Peer) int {
		return cmp.Or(cmp.Compare(backlogAge(b), backlogAge(a)), cmp.Compare(b.PendingSeconds(), a.PendingSeconds()), cmp.Compare(b.SilenceSeconds, a.SilenceSeconds))
	})
	shown := peers
	if !all {
		shown = peers[:min(len(peers), shownPeers)]
	}
	// The reasons for slow paths are long and shared, so they follow the table.
	var reasons []string
	table := newTable(out)
	fmt.Fprintln(table, "  PEER\tPATH\tRTT\tRESENT\tHEARD\tOLDEST PENDING")
	for _, p := range shown {
		path := fabric.Path{Device: p.Device, Send: p.Send, Receive: p.Receive, Bulk: p.Bulk}.String()
		if p.Why != "" {
			if !slices.Contains(reasons, p.Why) {
				reasons = append(reasons, p.Why)
			}
			path += fmt.Sprintf(" [%d]", slices.Index(reasons, p.Why)+1)
		}
		rtt := "-"
		if p.RTTMicros > 0 {
			rtt = roughly(p.RTTMicros / 1e6)
		}
		fmt.Fprintf(table, "  %s\t%s\t%s\t%d\t%s ago\t%s\n", peerName(p), oneLine(path), rtt, p.Retransmits, roughly(p.SilenceSeconds), describeOperation(p.Oldest))
	}
	table.Flush()
	if more := len(peers) - len(shown); more > 0 {
		fmt.Fprintf(out, "  and %d more, which --all shows\n", more)
	}
	for i, why := range reasons {
		fmt.Fprintf(out, "  [%d] %s\n", i+1, oneLine(why))
	}
	for _, p := range shown {
		for _, backlog := range describeBacklogs(p) {
			fmt.Fprintf(out, "  held up   %s\n", backlog)
		}
	}
}

func peerName(p status.Peer) string {
	if p.Service == "" {
		return oneLine(p.Addr)
	}
	return oneLine(p.Addr + "/" + p.Service)
}

func backlogAge(p status.Peer) (seconds float64) {
	for _, b := range []*status.Backlog{p.HeldUp, p.HoldsUp} {
		if b != nil {
			seconds = max(seconds, b.AgeSeconds)
		}
	}
	return seconds
}

func describeBacklogs(p status.Peer) (lines []string) {
	if b := p.HeldUp; b != nil {
		lines = append(lines, fmt.Sprintf("sending to %s waits for %s unreceived there, the oldest for %s", peerName(p), plural(b.Messages, "message"), roughly(b.AgeSeconds)))
	}
	if b := p.HoldsUp; b != nil {
		lines = append(lines, fmt.Sprintf("sending from %s waits for %s unreceived here, the oldest for %s", peerName(p), plural(b.Messages, "message"), roughly(b.AgeSeconds)))
	}
	return lines
}

func describeOperation(op *status.Operation) string {
	if op == nil {
		return "-"
	}
	return oneLine(fmt.Sprintf("%s of %d bytes, tag %d, has waited %s for %s", op.Kind, op.Len, op.Tag, roughly(op.AgeSeconds), op.Waiting))
}

// roughly prints seconds to three digits.
func roughly(seconds float64) string {
	d, unit := time.Duration(seconds*1e9), time.Nanosecond
	for d/unit >= 1000 && unit < time.Second {
		unit *= 10
	}
	return d.Round(unit).String()
}
