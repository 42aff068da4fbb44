//go:build ofi && linux && cgo

package ofi

import (
	"testing"

	"github.com/xfab-io/xfab/internal/mono"
)

func TestNoFrameFollowsABadOneWhileTheLinkDrains(t *testing.T) {
	r := newReceiver()
	r.drainUntil = mono.Never // as draining sets it for a peer that holds a key
	r.receive(header{kind: packetData, number: 0}, []byte("\x00\x00\x03\x00one"))
	r.receive(header{kind: packetData, number: 1}, []byte("\x03\x00two"))
	if len(r.frames) > 0 {
		t.Errorf("the failed link raised %q", r.frames)
	}
}
