package wire

import (
	"encoding/hex"
	"maps"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/region"
)

// TestGoldenPackets holds the formats still. Released peers send these bytes, so
// testdata/packets.txt only ever gains lines.
func TestGoldenPackets(t *testing.T) {
	const id = 0x1122334455667789
	header := func(kind Type, flags Flags) []byte { return Header{kind, flags, id, 42}.Append(make([]byte, 0, 256)) }
	data := func(body []byte) []byte { return append(header(Data, AckNow|PrefersFast), body...) }
	piece := func(kind PieceKind) []byte {
		return append((&Piece{Kind: kind, Op: 0x202, Offset: 0x10000}).Append(AppendReceived(nil, 9)), "data"...)
	}
	packets := map[string][]byte{
		"frames":      AppendChecksum(data(everyFrame())),
		"write-piece": AppendChecksum(data(piece(WritePiece))),
		"read-piece":  AppendChecksum(data(piece(ReadPiece))),
		"probe":       AppendChecksum(AppendPadding(data(AppendPing(AppendReceived(nil, 0))), 32)),
		"sealed":      NewGuard([32]byte{1, 2, 3}, KernelLane).Seal(data(piece(ReadPiece)), 5<<32+42),
		"accept":      AppendChecksum(Params{FastOnly, 5 * time.Second, 1 << 20}.Append(header(Accept, OnKernelLane))),
		"types":       {byte(Data), byte(DirectRequest), byte(DirectReply), byte(Hello), byte(Cookie), byte(Connect), byte(Accept), byte(Refuse), byte(Reset)},
		"refusals": {byte(RefuseNotListening), byte(RefuseFull), byte(RefuseVersion), byte(RefuseSecretNeeded),
			byte(RefuseSecretUnwanted), byte(RefuseSecretWrong), byte(RefuseNoXDP), byte(RefuseNoRoute)},
		"aborts":   {byte(AbortClosed), byte(AbortSilence), byte(AbortViolation), byte(AbortNoXDP)},
		"verdicts": {byte(region.OK), byte(region.BadKey), byte(region.Denied), byte(region.OutOfRange), byte(region.Misaligned)},
		"message":  append(AppendRecord(nil, Message, 4), "data"...),
		"proceed":  (&Reply{Op: 0x202}).Append(nil, Proceed),
		"done":     (&Reply{Op: 0x303, Verdict: region.Denied, Data: []byte("data")}).Append(nil, Done),
		"cancel":   (&Reply{Op: 0x202}).Append(nil, Cancel),
		"finish":   AppendRecord(nil, Finish, 0),
	}
	for i, name := range []string{"write", "long-write", "read", "fetch-add", "compare-swap"} {
		packets[name] = everyRequest()[i].Append(nil)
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
