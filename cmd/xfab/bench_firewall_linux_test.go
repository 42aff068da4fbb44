package main

import (
	"strings"
	"sync"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// behindFirewall runs every operation, and the doctor, against a benchmark server whose host drops one protocol.
func behindFirewall(t *testing.T, protocol string) (bench, doctor result) {
	if testing.Short() {
		t.Skip("waits for timeouts")
	}
	near, far := newPair(t, lab.LinkOptions{})
	startXfab(t, far.Namespace, asRoot, "bench", "--json", "--spin", "0")
	labtest.Run(t, far.Namespace, "nft", "add table inet f { chain in { type filter hook input priority 0; meta l4proto "+protocol+" drop; }; }")
	var wg sync.WaitGroup // most of their time is spent waiting
	wg.Go(func() { doctor = runXfab(t, near.Namespace, asRoot, "doctor", far.IPv4.String()) })
	bench = runXfab(t, near.Namespace, asRoot, strings.Fields("bench --json --spin 0 --verify --count 4 --op all --test lat,rate --size 64,1M --pieces 3 "+far.IPv4.String())...)
	wg.Wait()
	return bench, doctor
}

func TestWithoutUDPEverythingGoesOverTCP(t *testing.T) {
	r, doctor := behindFirewall(t, "udp")
	for _, one := range r.benchResults(t, 16) {
		if one.Path != "tcp" || one.Backend != "auto" || one.Ops != 4 {
			t.Errorf("got %+v", one)
		}
	}
	if !strings.Contains(r.stderr, "every operation goes over TCP") {
		t.Errorf("it said %q", r.stderr)
	}
	doctor.says(t, exitDone, "warn handshake no answer from UDP port 7640", "open UDP port 7640", "ok TCP", "carries everything")
}

func TestWithoutTCPEverythingGoesOverUDP(t *testing.T) {
	r, doctor := behindFirewall(t, "tcp")
	for _, one := range r.benchResults(t, 16) {
		if one.Path != "udp" || one.ChunksTCP != 0 || one.Ops != 4 {
			t.Errorf("got %+v", one)
		}
	}
	doctor.says(t, exitDone, "ok kernel UDP", "warn TCP", "XFAB_TCP_LISTEN")
}
