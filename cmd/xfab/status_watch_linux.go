package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/host/status"
)

const (
	leastInterval = 100 * time.Millisecond
	clearScreen   = "\x1b[H\x1b[2J"
)

// watch shows the endpoints' rates, or the whole status as JSON, at each interval until ctx ends.
func watch(ctx context.Context, out io.Writer, interval time.Duration, asJSON bool) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	var before []status.Endpoint
	var then time.Time
	for {
		now := time.Now()
		endpoints, err := status.Collect()
		switch {
		case err != nil:
		case asJSON:
			h, _ := withAgents(endpoints) // one that does not answer is left out
			err = json.NewEncoder(out).Encode(h)
		case !then.IsZero():
			screen := "\n"
			if isTerminal(out) {
				screen = clearScreen
			}
			_, err = fmt.Fprintf(out, "%s%s, rates a second\n%s", screen, now.Format(time.TimeOnly), rateTable(before, endpoints, now.Sub(then)))
		}
		if err != nil {
			return err
		}
		before, then = endpoints, now
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

// rateTable has a row for each endpoint, with its services counted in.
func rateTable(before, after []status.Endpoint, elapsed time.Duration) string {
	if len(after) == 0 {
		return noEndpoint() + "\n"
	}
	earlier := map[string]status.Endpoint{}
	for _, e := range status.Fold(before) {
		earlier[e.ID] = e
	}
	var out, notes strings.Builder
	table := newTable(&out)
	fmt.Fprintln(table, "NAME\tPID\tMSG OUT\tMSG IN\tRMA OUT\tSERVED\tBYTES OUT\tBYTES IN\tRESENT\tRTT\tPEERS")
	for _, e := range status.Fold(after) {
		was := earlier[e.ID] // one that is new started from zero
		if e.Error != "" {
			fmt.Fprintf(&notes, "process %d (%s): %s\n", e.PID, oneLine(e.Command), oneLine(e.Error))
			continue
		}
		fmt.Fprintf(table, "%s\t%d\t", oneLine(e.Name), e.PID)
		for i, n := range watchedCounts(e) {
			rate := "-"
			if from := watchedCounts(was)[i]; was.Error == "" && n >= from {
				rate = scaled(float64(n-from) / elapsed.Seconds())
			}
			fmt.Fprint(table, rate, "\t")
		}
		rtt := "-"
		if times := e.RoundTrips(); len(times) > 0 {
			rtt = roughly(times[len(times)/2])
		}
		_, receive, _ := e.Paths()
		fmt.Fprintf(table, "%s\t%s\n", rtt, joinCounts(sortedCounts(receive)))
		if i := slices.IndexFunc(e.Peers, func(p status.Peer) bool { return backlogAge(p) > elapsed.Seconds() }); i >= 0 {
			fmt.Fprintf(&notes, "%s (process %d): %s\n", oneLine(e.Name), e.PID, strings.Join(describeBacklogs(e.Peers[i]), "; "))
		}
	}
	table.Flush()
	return out.String() + notes.String()
}

func watchedCounts(e status.Endpoint) []uint64 {
	return []uint64{e.MessagesSent, e.MessagesReceived, e.Accesses, e.Served, e.BytesSent, e.BytesReceived, e.Retransmits}
}

// scaled writes a number to three digits with a decimal prefix, as in "1.25M".
func scaled(v float64) string {
	prefixes := []string{"", "k", "M", "G", "T", "P", "E"}
	for v >= 999.5 && len(prefixes) > 1 {
		v, prefixes = v/1000, prefixes[1:]
	}
	return bench.Figure(v) + prefixes[0]
}
