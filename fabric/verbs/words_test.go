//go:build verbs && linux && cgo

package verbs

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

var somePeer = netip.MustParseAddrPort("192.0.2.1:7640")

func wantFault(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) || strings.ContainsAny(err.Error(), "\n%") {
		t.Errorf("got %v, want one line of the kind %q that says %q", err, kind, words)
	}
}

func TestEveryStatusHasWords(t *testing.T) {
	if err := ibv.Load(); err != nil {
		t.Skip(err)
	}
	for status := ibv.Success + 1; status.String() != "unknown"; status++ {
		wantFault(t, explainStatus(somePeer, "mlx5_0", status), transport.ErrPeerLost, " ")
	}
	wantFault(t, explainStatus(somePeer, "mlx5_0", ibv.RetriesExceeded), transport.ErrPeerLost, "192.0.2.1:7640 no longer acknowledges")
}

func TestEveryRejectionHasWords(t *testing.T) {
	for reason := 1; reason <= 33; reason++ {
		err := explainRejection(somePeer, reason, make([]byte, 148))
		wantFault(t, err, transport.ErrRefused, somePeer.String())
		if strings.Contains(err.Error(), "code") {
			t.Errorf("reason %d has no words: %v", reason, err)
		}
	}
	wantFault(t, explainRejection(somePeer, 8, nil), transport.ErrRefused, "nothing listens at 192.0.2.1:7640")
	wantFault(t, explainRejection(somePeer, -int(syscall.ECONNREFUSED), nil), transport.ErrRefused, "nothing listens")
	wantFault(t, explainRejection(somePeer, 900, nil), transport.ErrRefused, "newer than this version")
	wantFault(t, explainRejection(somePeer, 28, greeting(refusedFull, 1)), transport.ErrRejected, "MaxPeers")
	wantFault(t, explainRejection(somePeer, 28, []byte("xfab\x09\x01")), transport.ErrRefused, "version 9")
}

func TestDeviceRetriesOutlastPeerTimeout(t *testing.T) {
	for timeout, want := range map[time.Duration]uint8{0: 1, time.Second: 16, 5 * time.Second: 18, 1 << 62: 31} {
		if got := ackExponent(timeout); got != want {
			t.Errorf("ackExponent(%v) = %d, want %d", timeout, got, want)
		}
	}
}
