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
	var asJSON, all bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show interfaces, endpoints, peers and what they wait for",
		Long: `Shows the agents and the endpoints in this network namespace. Root sees every
endpoint, and anyone else their own. Peers come in order of their oldest pending
operation and then of their silence, so one that is stuck comes first.`,
		Example: `  xfab status
  sudo xfab status --all
  xfab status --json | jq '.endpoints[].peers[] | select(.oldest.age_s > 1)'`,
		Args:              noArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			endpoints, err := status.Collect()
			if err != nil {
				return err
			}
			// An agent that does not answer is reported after all that did.
			agents, err := agent.List()
			h := hostStatus{Version: 1, Interfaces: append([]agent.Status{}, agents...), Endpoints: endpoints}
			if asJSON {
				return cmp.Or(json.NewEncoder(cmd.OutOrStdout()).Encode(h), err)
			}
			h.print(cmd.OutOrStdout(), all)
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object, with every peer")
	cmd.Flags().BoolVar(&all, "all", false, fmt.Sprintf("show every peer, not the first %d of each endpoint", shownPeers))
	return cmd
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
	switch {
	case len(h.Endpoints) > 0:
	case os.Geteuid() == 0:
		fmt.Fprintln(out, "\nNo endpoint is open.")
	default:
		fmt.Fprintln(out, "\nYou have no endpoint open; root sees other users'.")
	}
	for _, e := range h.Endpoints {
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
	fmt.Fprintf(out, "%s: %s, back end %s, %s\n", bold.paint(out, oneLine(e.Addr)), process, oneLine(e.Backend), plural(len(e.Peers), "peer"))
	fmt.Fprintf(out, "  messages  %d out, %d in, %d unreceived; %d reads, writes and atomics\n", e.MessagesSent, e.MessagesReceived, e.Unreceived, e.Accesses)
	if !e.Service {
		fmt.Fprintf(out, "  packets   xdp %d out, %d in; ring %d in; kernel %d out, %d in; %d sent again\n", e.SentXDP, e.ReceivedXDP, e.ReceivedRing, e.SentKernel, e.ReceivedKernel, e.Retransmits)
		if e.SentSHM+e.ReceivedSHM > 0 {
			fmt.Fprintf(out, "  records   shm %d out, %d in\n", e.SentSHM, e.ReceivedSHM)
		}
		var drops []namedCount
		for _, reason := range slices.Sorted(maps.Keys(e.Drops)) {
			drops = append(drops, namedCount{reason, e.Drops[reason]})
		}
		fmt.Fprintf(out, "  drops     %s\n", joinCounts(drops))
	}
	if e.Oldest != nil {
		fmt.Fprintf(out, "  pending   %d; the oldest, with %s: %s\n", e.Pending, oneLine(cmp.Or(e.Oldest.Peer, "any peer")), describeOperation(e.Oldest))
	}
	if len(e.Peers) > 0 {
		printPeers(out, e.Peers, all)
	}
}

func printPeers(out io.Writer, peers []status.Peer, all bool) {
	peers = slices.SortedStableFunc(slices.Values(peers), func(a, b status.Peer) int {
		return cmp.Or(cmp.Compare(pendingAge(b.Activity), pendingAge(a.Activity)), cmp.Compare(b.SilenceSeconds, a.SilenceSeconds))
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
		fmt.Fprintf(table, "  %s\t%s\t%s\t%d\t%s ago\t%s\n", oneLine(p.Addr), oneLine(path), rtt, p.Retransmits, roughly(p.SilenceSeconds), describeOperation(p.Oldest))
	}
	table.Flush()
	if more := len(peers) - len(shown); more > 0 {
		fmt.Fprintf(out, "  and %d more, which --all shows\n", more)
	}
	for i, why := range reasons {
		fmt.Fprintf(out, "  [%d] %s\n", i+1, oneLine(why))
	}
}

func pendingAge(a status.Activity) float64 {
	if a.Oldest == nil {
		return 0
	}
	return a.Oldest.AgeSeconds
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
