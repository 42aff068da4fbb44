package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// If each session probed as it would alone, a stall would feed itself.
func TestStalledPeerOfManySessionsIsNotBuriedInProbes(t *testing.T) {
	const sessions, stall, packetsEach = 500, 100 * time.Millisecond, 6 + 1 // the probes, and a keepalive for the lease
	s := newStage(t)
	client, server := s.start("auto"), s.start("auto")
	key, _ := s.expose(server, 8)
	var peers []*engine.Peer
	for range sessions {
		peers = append(peers, s.connect(client, server))
	}
	server.Pause(stall)
	s.record()
	answered := map[*engine.Peer]bool{}
	for _, peer := range peers {
		op := &engine.Op{Request: engine.Request{Kind: engine.FetchAdd, Peer: peer, Key: key}}
		op.Done = func(*engine.Op) { answered[peer] = op.Err == nil }
		client.Do(func() { client.Root().Post(op) })
	}
	s.Run(stall-time.Millisecond, nil)
	if t.Log(len(s.sent), "packets"); len(s.sent) > sessions*packetsEach {
		t.Errorf("%d sessions sent %d packets in a stall of %v", sessions, len(s.sent), stall)
	}
	s.Run(stall, nil)
	for _, peer := range peers {
		if !answered[peer] {
			t.Fatal("an operation has not succeeded")
		}
	}
}
