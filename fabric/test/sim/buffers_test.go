package sim

import (
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// The data of a read is not copied, so only its header and its done frame need memory.
func TestServingReadsTakesLittleOfTheBudget(t *testing.T) {
	const reads, size = 256, 2 << 10
	s := newTestbed(t)
	s.Weather.Delay = time.Millisecond
	a, b := s.start("udp"), s.start("udp")
	peer := s.connect(a, b)
	key, _ := s.expose(b, size)
	var count, most int
	for range reads {
		s.repeat(a, engine.Request{Kind: engine.Read, Peer: peer, Key: key, Buf: make([]byte, size)}, &count)
	}
	s.Run(50*time.Millisecond, func() bool {
		most = max(most, b.Network().Info().Buffered)
		return false
	})
	if t.Log(count, "reads;", most, "bytes"); count < reads || most > reads*size {
		t.Fail()
	}
}
