package networks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestXDPBypassesTheKernelAndSparesOtherTraffic(t *testing.T) {
	messages := uint64(1_000_000)
	if testing.Short() {
		messages /= 20
	}
	labtest.NeedTool(t, "ping")
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	start := time.Now()
	receiver := open(t, b.Namespace, fabric.Config{Backend: "xdp", Listen: at(b.IPv4)})
	sender := open(t, a.Namespace, fabric.Config{Backend: "xdp"})
	ctx, cancel := context.WithTimeout(t.Context(), 4*hangTimeout)
	defer cancel()
	p, err := sender.Connect(ctx, receiver.Addr(), nil)
	labtest.Must(t, err)

	// The stream runs until the other traffic has had its turn too.
	var othersDone atomic.Bool
	const last = 1 << 63
	results := make(chan error, 2)
	go func() {
		q, data := sender.NewQueue(), make([]byte, 64)
		ops, done := make([]fabric.Op, 250), make([]fabric.Completion, 250)
		var err error
		tag := uint64(0)
		for err == nil && (tag < messages || !othersDone.Load()) {
			for i := range ops {
				ops[i] = fabric.Op{Kind: fabric.OpSend, Peer: p, Tag: tag, Buf: data}
				tag++
			}
			q.Post(ops...)
			for left := len(ops); err == nil && left > 0; {
				var n int
				n, err = q.Wait(ctx, done)
				left -= n
				for _, c := range done[:n] {
					err = cmp.Or(err, c.Err)
				}
			}
		}
		results <- errors.Join(err, p.Send(ctx, tag|last, data))
	}()
	go func() {
		buf := make([]byte, 64)
		for next := uint64(0); ; next++ {
			m, err := receiver.Recv(ctx, fabric.Match{Ignore: fabric.AnyTag}, buf)
			if err == nil && m.Tag&^last != next {
				err = fmt.Errorf("message %d came in place of %d", m.Tag, next)
			}
			if err != nil || m.Tag >= last {
				results <- err
				return
			}
		}
	}()
	for _, to := range []fmt.Stringer{b.IPv4, b.IPv6} {
		labtest.Run(t, a.Namespace, "ping", "-c", "3", "-i", "0.01", "-w", "30", to.String())
	}
	// TCP's port of the same number is no concern of xfab's.
	labtest.Must(t, copyByTCP(a, b, receiver.Addr(), 4<<20))
	othersDone.Store(true)
	labtest.Must(t, errors.Join(<-results, <-results))

	// The handshake, the links' first probes, and each second four keepalives and four answers, with their retries.
	allowed := 30 + uint64(16*time.Since(start).Seconds())
	for _, h := range nw.Hosts {
		counters, err := h.UDPCounters()
		labtest.Must(t, err)
		t.Logf("%s: %+v", h.Name, counters)
		if counters.In > allowed || counters.Out > allowed || counters.InErrors > 0 {
			t.Errorf("%s: the kernel's UDP counted %+v, where %d each way are allowed", h.Name, counters, allowed)
		}
	}
	if got := receiver.Stats(); got.MessagesReceived < messages || got.ReceivedXDP == 0 {
		t.Errorf("the receiver counts %+v", got)
	}
}

func copyByTCP(from, to *lab.Host, addr string, size int) error {
	var listener net.Listener
	if err := to.Do(func() (err error) { listener, err = net.Listen("tcp", addr); return err }); err != nil {
		return err
	}
	defer listener.Close()
	var out net.Conn
	if err := from.Do(func() (err error) { out, err = net.DialTimeout("tcp", addr, hangTimeout); return err }); err != nil {
		return err
	}
	defer out.Close()
	in, err := listener.Accept()
	if err != nil {
		return err
	}
	defer in.Close()
	go func() { _, _ = out.Write(make([]byte, size)) }() // a failure shows as a short read
	if err := in.SetDeadline(time.Now().Add(hangTimeout)); err != nil {
		return err
	}
	_, err = io.CopyN(io.Discard, in, int64(size))
	return err
}
