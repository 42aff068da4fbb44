package fabric

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// spunShare is the part of ten seconds' waiting that goes in spinning, where a spinner
// loses its core for gap after each run.
func spunShare(l *hostLoad, run, gap time.Duration) float64 {
	const total, step = 10 * time.Second, 10 * time.Microsecond
	var spun, ran time.Duration
	l.restart()
	for now := mono.Time(1); now < mono.Time(total); now = now.Add(step) {
		if l.maySpin(false, now) {
			if spun, ran = spun+step, ran+step; ran >= run {
				spun, ran, now = spun+gap, 0, now.Add(gap)
			}
		}
	}
	return float64(spun) / float64(total)
}

func TestSpinningStopsWhileItDoesNotPay(t *testing.T) {
	const ms = time.Millisecond
	var l hostLoad
	for _, c := range []struct {
		host        string
		run, gap    time.Duration
		least, most float64
	}{
		{"with a daemon", 30 * ms, 4 * ms, 0.99, 1.1},
		{"that stops the process", 100 * ms, time.Second, 0.99, 1.1},
		{"with a busy loop on each core", 3 * ms, 3 * ms, 0, 0.05},
		{"that is idle again", time.Hour, 0, 0.8, 1},
	} {
		if share := spunShare(&l, c.run, c.gap); share < c.least || share > c.most {
			t.Errorf("on a host %s, %.3f of the time went in spinning", c.host, share)
		}
	}
}

func TestCallersThatBlockAreServedAndCancelled(t *testing.T) {
	ep, err := Open(Config{Listen: "127.0.0.1:0", Backend: "udp"})
	if err != nil {
		t.Fatal(err)
	}
	defer ep.Close()
	peer, err := ep.Connect(t.Context(), ep.Addr(), nil)
	if err != nil {
		t.Fatal(err)
	}
	ep.driver.lock()
	ep.driver.load.left = time.Hour
	ep.driver.unlock()
	var callers sync.WaitGroup
	for tag := range uint64(4) {
		callers.Go(func() {
			for range 500 {
				sent := peer.Send(t.Context(), tag, nil)
				if _, err := ep.Recv(t.Context(), Match{Tag: tag}, nil); sent != nil || err != nil {
					t.Error(sent, err)
					return
				}
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			if _, err := ep.Recv(ctx, Match{Tag: tag}, nil); !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		})
	}
	callers.Wait()
}
