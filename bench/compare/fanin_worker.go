//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xfab-io/xfab/fabric"
)

// proceed tells a client first to send, and then to report.
const proceed = syscall.SIGUSR1

// fanInTimeout leaves the server time to say how far it got before the trial ends.
const fanInTimeout = 15 * time.Second

// serveFanIn says when it listens and when all have connected, and then reports.
func serveFanIn(ctx context.Context, o task, ready func()) error {
	receive := receiveXfab
	if o.Backend == "tcp" {
		receive = receiveTCP
	}
	report, err := receive(ctx, o, ready)
	if err != nil {
		return err
	}
	return reportAndWait(ctx, report)
}

// reportAndWait keeps the process alive, so that the others do not count it lost.
func reportAndWait(ctx context.Context, report fanInReport) error {
	if err := json.NewEncoder(os.Stdout).Encode(report); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func receiveXfab(ctx context.Context, o task, ready func()) (report fanInReport, err error) {
	load := o.FanIn
	ep, err := fabric.Open(o.config())
	if err != nil {
		return report, err
	}
	ready()
	missing := make(map[*fabric.Peer]int, load.Peers)
	for range load.Peers {
		peer, err := ep.Accept(ctx)
		if err != nil {
			return report, err
		}
		missing[peer] = load.Messages
	}
	buf, before, total := filled(load.Size), ep.Stats(), int64(load.Peers*load.Messages)
	ready()

	// Between rounds of receiving it gives up on the messages of lost peers.
	for deadline := time.Now().Add(fanInTimeout); len(missing) > 0; {
		round, cancel := context.WithTimeout(ctx, time.Second)
		for len(missing) > 0 && round.Err() == nil {
			msg, err := ep.Recv(round, fabric.Match{}, buf)
			if err != nil {
				continue // the round is over, or a sender was lost in mid-message
			}
			if missing[msg.From]--; missing[msg.From] <= 0 {
				delete(missing, msg.From)
			}
			if report.Messages++; load.Pause > 0 && report.Messages == total/2 {
				_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // a process may always signal itself
			}
		}
		report.End = time.Now()
		cancel()
		for peer := range missing {
			if peer.Err() != nil {
				delete(missing, peer)
			}
		}
		if len(missing) > 0 && (report.End.After(deadline) || ctx.Err() != nil) {
			return report, fmt.Errorf("unfinished after %v, with %d of %d messages, %d peers lost and %d packets dropped",
				fanInTimeout, report.Messages, total, load.Peers-ep.Stats().Peers, overflows(ep.Stats()))
		}
	}
	after := ep.Stats()
	report.Lost, report.Dropped = load.Peers-after.Peers, overflows(after)-overflows(before)
	report.XDP, report.Kernel = after.ReceivedXDP-before.ReceivedXDP, after.ReceivedKernel-before.ReceivedKernel
	report.Retransmits = after.Retransmits - before.Retransmits
	return report, nil
}

func overflows(s fabric.Stats) uint64 { return s.Drops["socket_full"] + s.Drops["ring_full"] }

// receiveTCP has a reader for each connection, which tells the receiving goroutine of each whole message.
func receiveTCP(ctx context.Context, o task, ready func()) (report fanInReport, err error) {
	load := o.FanIn
	listener, err := net.Listen("tcp", o.Server.String())
	if err != nil {
		return report, err
	}
	ready()
	// Nobody looks at the bytes, so the readers share a buffer that stays in the cache.
	buf, arrivals := filled(load.Messages*load.Size), make(chan error, load.Peers*load.Messages)
	for range load.Peers {
		conn, err := listener.Accept()
		if err != nil {
			return report, err
		}
		go func() {
			for partial := 0; ; {
				n, err := conn.Read(buf)
				if err != nil {
					arrivals <- err
					return
				}
				for partial += n; partial >= load.Size; partial -= load.Size {
					arrivals <- nil
				}
			}
		}()
	}
	ready()
	for ; report.Messages < int64(cap(arrivals)) && err == nil; report.Messages++ {
		select {
		case err = <-arrivals:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	report.End = time.Now()
	return report, err
}

// sendFanIn connects this client's share of the peers, and sends on each from a goroutine of its own.
func sendFanIn(ctx context.Context, o task, ready func()) error {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, proceed)
	connect := connectXfabSenders
	if o.Backend == "tcp" {
		connect = connectTCPSenders
	}
	senders, report, err := connect(ctx, o, o.FanIn.Peers/fanInClients)
	if err != nil {
		return err
	}
	buf, start := filled(o.FanIn.Size), make(chan struct{})
	var waiting sync.WaitGroup
	waiting.Add(len(senders))
	for _, send := range senders {
		go func() {
			waiting.Done()
			<-start
			// A failure shows at the server, and as a lost peer in the report.
			for i := 0; i < o.FanIn.Messages && send(buf) == nil; i++ {
			}
		}()
	}
	waiting.Wait()
	ready()
	<-signals
	close(start)
	<-signals
	return reportAndWait(ctx, report())
}

type sender func(message []byte) error

func connectXfabSenders(ctx context.Context, o task, n int) (senders []sender, report func() fanInReport, err error) {
	ep, err := fabric.Open(o.config())
	if err != nil {
		return nil, nil, err
	}
	peers, err := connectPeers(ctx, ep, o, n)
	if err != nil {
		return nil, nil, err
	}
	for _, peer := range peers {
		senders = append(senders, func(message []byte) error { return peer.Send(ctx, 0, message) })
	}
	before := ep.Stats()
	return senders, func() fanInReport {
		after := ep.Stats()
		return fanInReport{
			Lost: n - after.Peers, Retransmits: after.Retransmits - before.Retransmits,
			XDP: after.SentXDP - before.SentXDP, Kernel: after.SentKernel - before.SentKernel,
		}
	}, nil
}

func connectTCPSenders(_ context.Context, o task, n int) (senders []sender, report func() fanInReport, err error) {
	for range n {
		conn, err := net.Dial("tcp", o.Server.String())
		if err != nil {
			return nil, nil, err
		}
		senders = append(senders, func(message []byte) error {
			_, err := conn.Write(message)
			return err
		})
	}
	// The report holds the senders, or the collector would close their connections.
	return senders, func() fanInReport { return fanInReport{Messages: int64(len(senders) * o.FanIn.Messages)} }, nil
}

// connectPeers makes n connections, and on xdp gives AF_XDP a moment to join in.
func connectPeers(ctx context.Context, ep *fabric.Endpoint, o task, n int) ([]*fabric.Peer, error) {
	peers := make([]*fabric.Peer, n)
	dials, dialing := errgroup.WithContext(ctx)
	dials.SetLimit(32)
	for i := range peers {
		dials.Go(func() (err error) {
			peers[i], err = ep.Connect(dialing, o.Server.String(), nil)
			return err
		})
	}
	if err := dials.Wait(); err != nil || o.Backend != "xdp" {
		return peers, err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_ = await(ctx, "AF_XDP", func() (bool, error) { return peers[n-1].Path().Send == "xdp", nil }) // the result will show the path
	return peers, nil
}

// filled returns a buffer with pages of its own. Memory that was never written is one page of zeros.
func filled(size int) []byte { return bytes.Repeat([]byte{0xff}, size) }
