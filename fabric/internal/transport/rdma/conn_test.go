package rdma

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(fmt.Sprint(err), words) {
		t.Fatalf("got the error %v, want %v with the words %q", err, kind, words)
	}
}

func secret(s string) func(*transport.Config) {
	return func(cfg *transport.Config) { cfg.Secret = []byte(s) }
}

func TestSecretNeedsTheOption(t *testing.T) {
	for value, want := range map[string]error{"": transport.ErrUnsupported, " No": transport.ErrUnsupported, "maybe": transport.ErrInvalid} {
		cfg := transport.Config{Secret: []byte("s")}
		if value != "" {
			cfg.Options = map[string]string{OptionAuthOnly: value}
		}
		_, err := Open(cfg, nil)
		wantError(t, err, want, OptionAuthOnly)
	}
}

func TestSecretAuthenticates(t *testing.T) {
	for _, c := range []struct{ dialer, listener, words string }{
		{"one", "one", ""}, {"one", "two", "different Secret"}, {"", "one", "requires a Secret"}, {"one", "", "has no Secret"},
	} {
		n := newNetwork(t, 1)
		a, b := n.open(secret(c.dialer)), n.open(secret(c.listener))
		p := a.dial(b)
		if admitted := c.words == ""; p.connected != admitted || (len(b.accepted) == 1) != admitted {
			t.Fatalf("%+v: connected %v, accepted %d", c, p.connected, len(b.accepted))
		} else if !admitted {
			wantError(t, p.why, transport.ErrAuth, c.words)
			n.until("the listener forgets the dialer", func() bool { return len(b.e.conns) == 0 })
		}
	}
}

func TestDialerRefusesItsOwnProofAsAWelcome(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(secret("one")), n.open(nil)
	b.stopped = true
	p := &peer{t: t}
	p.Conn, _ = a.e.Dial(b.addr, p)
	far := b.links[0]
	far.connected = true
	n.step()
	far.Send((&frame{kind: kindChallenge, flags: flagSecret, timeoutMillis: 1000}).append(nil), nil)
	n.step()
	far.Send([]byte{byte(kindWelcome)}, far.inbox[1][1:])
	n.step()
	wantError(t, p.why, transport.ErrAuth, "different Secret")
}

func TestDialEndsInTime(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(nil), n.open(nil)
	b.stopped = true
	wantError(t, a.dial(b).why, transport.ErrUnreachable, "did not answer")
}

func TestConnectionsAreBounded(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(nil), n.open(func(cfg *transport.Config) { cfg.MaxConns = 1 })
	a.dial(b)
	wantError(t, a.dial(b).why, transport.ErrRefused, "")
	_, err := b.e.Dial(a.addr, &peer{t: t})
	wantError(t, err, transport.ErrLimit, "MaxPeers")
}

func TestCloseDeliversMessagesInOrder(t *testing.T) {
	a, b, ab, ba := pair(t, 1)
	var want []string
	for i := range 20 {
		for ab.writable = false; !ab.Send([]byte("m"), fmt.Append(nil, i)); ab.writable = false {
			a.net.until("writable", func() bool { return ab.writable })
		}
		want = append(want, fmt.Sprint("m", i))
	}
	ab.Close()
	a.net.until("both ended", func() bool { return ab.ended && ba.ended })
	if !slices.Equal(ba.messages, want) || ab.why != nil || len(a.e.conns)+len(b.e.conns) > 0 {
		t.Fatalf("got %q, and the end %v", ba.messages, ab.why)
	}
	wantError(t, ba.why, transport.ErrPeerClosed, "")
}

func TestBothSidesCloseAtOnce(t *testing.T) {
	for lead := range 2 {
		a, _, ab, ba := pair(t, 1)
		ab.Close()
		a.net.run(time.Duration(lead) * time.Millisecond)
		ba.Close()
		a.net.until("both ended", func() bool { return ab.ended && ba.ended })
		if ab.why != nil || ba.why != nil {
			t.Fatal(ab.why, ba.why)
		}
	}
}

func TestCloseSaysThatItCouldNotDeliver(t *testing.T) {
	a, b, ab, _ := pair(t, 1)
	b.stopped = true
	ab.Close()
	a.net.until("ended", func() bool { return ab.ended })
	wantError(t, ab.why, transport.ErrPeerLost, "")
}

func TestOnlyASilentPeerIsGivenUp(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(nil), n.open(func(cfg *transport.Config) { cfg.PeerTimeout = time.Hour })
	p := a.dial(b)
	n.run(5 * testTimeout)
	n.now = n.now.Add(5 * testTimeout) // both were suspended
	n.run(2 * testTimeout)
	if p.ended {
		t.Fatal(p.why)
	}
	b.stopped = true
	n.until("ended", func() bool { return p.ended })
	wantError(t, p.why, transport.ErrPeerLost, "silent")
}

func TestOutageShorterThanPeerTimeoutLosesNothing(t *testing.T) {
	for start := time.Duration(0); start < testTimeout/4; start += 7 * time.Millisecond {
		a, _, ab, ba := pair(t, 1)
		a.net.run(start)
		a.net.down = true
		a.net.run(testTimeout * 99 / 100)
		a.net.down = false
		if a.net.run(testTimeout / 2); ab.ended || ba.ended {
			t.Fatalf("from %v on: %v, %v", start, ab.why, ba.why)
		}
	}
}

func TestPeerThatIsHeardButCannotHearIsGivenUp(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.open(nil), n.open(func(cfg *transport.Config) { cfg.PeerTimeout = time.Hour })
	p := a.dial(b)
	a.mute = true
	n.until("ended", func() bool {
		b.accepted[0].Send([]byte("still here"), nil)
		return p.ended
	})
	wantError(t, p.why, transport.ErrPeerLost, "keepalive")
}
