package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// A sender that runs only in short fits looks stalled again and again, while
// another's messages keep coming. Both must get through.
func TestSlowLongMessageFinishesBesideOthers(t *testing.T) {
	s := newTestbed(t)
	s.Weather.Rate, s.Weather.Queue = 100<<20, 64<<10
	receiver, slow, other := s.start("udp"), s.start("udp"), s.start("udp")
	fromSlow, fromOther := s.connect(slow, receiver), s.connect(other, receiver)
	long := &engine.Op{Request: engine.Request{Kind: engine.Send, Peer: fromSlow, Buf: make([]byte, 1<<20)}}
	sent, received := false, 0
	long.Done = func(*engine.Op) { sent = true }
	slow.Do(func() { slow.Root().Post(long) })
	s.repeat(receiver, engine.Request{Kind: engine.Recv, Buf: make([]byte, 1<<20)}, &received)
	for fits := 0; !sent; fits++ {
		if fits == 200 {
			t.Fatal("the long message never arrives")
		}
		s.Run(time.Millisecond, nil)
		slow.Pause(300 * time.Millisecond)
		s.call(other, engine.Request{Kind: engine.Send, Peer: fromOther})
		s.Run(peerTimeout, func() bool { return !slow.Paused() })
		if fits == 0 && received == 0 {
			t.Fatal("the other peer's message waits for the long one")
		}
	}
	if long.Err != nil {
		t.Fatal(long.Err)
	}
}

func TestDeadSendersHoldUpNoLiveOne(t *testing.T) {
	for _, kind := range []engine.Kind{engine.Recv, engine.Claim} {
		s := newTestbed(t)
		s.peerTimeout = 5 * time.Second
		receiver, dead, live := s.start("udp"), s.start("udp"), s.start("udp")
		for range 40 {
			op := &engine.Op{Request: engine.Request{Kind: engine.Send, Peer: s.connect(dead, receiver), Buf: make([]byte, 64<<10)}}
			dead.Do(func() { dead.Root().Post(op) })
		}
		fromLive := s.connect(live, receiver)
		dead.Pause(time.Hour)
		s.Run(500*time.Millisecond, nil)
		s.call(live, engine.Request{Kind: engine.Send, Peer: fromLive, Buf: []byte("live")})
		s.Run(time.Millisecond, nil)
		start := s.Now()
		op := s.call(receiver, engine.Request{Kind: kind, Buf: make([]byte, 64<<10)})
		if took := s.Now().Sub(start); op.Err != nil || op.Message.Len != 4 || took > time.Millisecond {
			t.Errorf("kind %d found %d bytes after %v: %v", kind, op.Message.Len, took, op.Err)
		}
	}
}
