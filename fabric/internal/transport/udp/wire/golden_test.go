package wire

import (
	"encoding/hex"
	"maps"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/region"
)

// TestGoldenPackets holds the formats still. Released peers send these bytes, so
// testdata/packets.txt only gains lines until Version changes.
func TestGoldenPackets(t *testing.T) {
	const id = 0x1122334455667789
	header := func(kind Type, flags Flags) []byte { return Header{kind, flags, id, 42}.Append(make([]byte, 0, 256)) }
	data := func(flags Flags) []byte {
		b := make([]byte, DataSize, 256)
		PutData((*[DataSize]byte)(b), flags, id, 5<<32+42, Fields{Offset: 0x0304, Ack: 0x0102, Grant: 77, Backlog: 9})
		return b
	}
	params := Params{NoGSO, 5 * time.Second, netip.MustParseAddr("192.0.2.1"), 7640, 9, [17]byte{1, 16: 2}}
	ping := Options{Pings: [PingKinds]uint64{BypassProbe: 64}}
	packets := map[string][]byte{
		"data":           AppendChecksum(append(data(AckNow), "data"...)),
		"options":        AppendChecksum(append(everyOption().Append(data(HasOptions|ToSocket|BypassFails)), "data"...)),
		"probe":          AppendChecksum(Pad(ping.Append(data(HasOptions)), 64-ChecksumSize)),
		"sealed":         NewProtection([32]byte{1, 2, 3}).Seal(append(data(0), "data"...), 5<<32+42),
		"hello":          AppendChecksum(AppendHello(header(Hello, ToSocket), true)),
		"accept":         AppendChecksum(params.Append(header(Accept, ToSocket))),
		"refuse-version": RefuseVersionOf(append([]byte{Magic, 1}, header(Hello, ToSocket)[2:]...)),
		"types":          {byte(Data), byte(DirectRequest), byte(DirectReply), byte(Hello), byte(Cookie), byte(Connect), byte(Accept), byte(Refuse), byte(Reset)},
		"refusals": {byte(RefuseNotListening), byte(RefuseFull), byte(RefuseVersion), byte(RefuseSecretNeeded),
			byte(RefuseSecretUnwanted), byte(RefuseSecretWrong), byte(RefuseNoXDP), byte(RefuseNoRoute)},
		"aborts":   {byte(AbortClosed), byte(AbortSilence), byte(AbortViolation), byte(AbortNoXDP)},
		"verdicts": {byte(region.OK), byte(region.BadKey), byte(region.Denied), byte(region.OutOfRange), byte(region.Misaligned), byte(region.Faulted)},
		"verbs":    {byte(Read), byte(FetchAdd), byte(CompareSwap)},
	}
	maps.Copy(packets, directSamples())

	golden, err := os.ReadFile("testdata/packets.txt")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(golden)) {
		name, want, _ := strings.Cut(strings.TrimSpace(line), " ")
		if got := hex.EncodeToString(packets[name]); got != want {
			t.Errorf("%s has changed, which breaks older peers:\nwas %s\nis  %s", name, want, got)
		}
		delete(packets, name)
	}
	for name, packet := range packets {
		t.Errorf("testdata/packets.txt lacks: %s %x", name, packet)
	}
}
