package networks

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
	"github.com/xfab-io/xfab/rma"
)

// capture returns the frames that h's kernel saw while traffic ran.
func capture(t *testing.T, h *lab.Host, traffic func()) (frames [][]byte) {
	t.Helper()
	everything := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	var fd int
	labtest.Must(t, h.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(everything))
		return err
	}))
	defer unix.Close(fd)
	labtest.Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20))
	traffic()
	for buf := make([]byte, 1<<17); ; {
		n, err := unix.Read(fd, buf)
		if errors.Is(err, unix.EAGAIN) {
			return frames
		}
		labtest.Must(t, err)
		frames = append(frames, slices.Clone(buf[:n]))
	}
}

// dissect returns each field's values in the frames, as tshark finds them.
func dissect(t *testing.T, frames [][]byte, fields ...string) map[string][]string {
	t.Helper()
	le := binary.LittleEndian
	file, _ := hex.DecodeString("d4c3b2a1" + "02000400" + "0000000000000000" + "00000400" + "01000000") // pcap 2.4, Ethernet
	for _, frame := range frames {
		file = le.AppendUint32(le.AppendUint32(le.AppendUint64(file, 0), uint32(len(frame))), uint32(len(frame)))
		file = append(file, frame...)
	}
	path := filepath.Join(t.TempDir(), "xfab.pcap")
	labtest.Must(t, os.WriteFile(path, file, 0o600))
	fields = append(fields, "_ws.lua.error", "_ws.expert.message")
	args := []string{"-n", "-r", path, "-X", "lua_script:../../../wireshark/xfab.lua", "-Y", "udp && !icmp", "-T", "fields"}
	for _, field := range fields {
		args = append(args, "-e", field)
	}
	var complaints strings.Builder
	cmd := exec.CommandContext(t.Context(), "tshark", args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("tshark: %v\n%s", err, &complaints)
	}
	values := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		for i, column := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			values[fields[i]] = append(values[fields[i]], strings.FieldsFunc(column, func(r rune) bool { return r == ',' })...)
		}
	}
	if len(values["_ws.lua.error"]) > 0 {
		t.Fatalf("the dissector failed: %q", slices.Compact(values["_ws.expert.message"]))
	}
	return values
}

// frameOf puts a packet, given in hexadecimal, into an IPv4 frame for the default port.
func frameOf(t *testing.T, packet string) []byte {
	size := len(packet) / 2
	frame, err := hex.DecodeString(fmt.Sprintf(
		"0200000000020200000000010800"+"4500%04x0000400040110000c6120001c6120002"+"c3501dd8%04x0000%s", 28+size, 8+size, packet))
	labtest.Must(t, err)
	return frame
}

// converse makes every kind of access, and returns how many packets were sent.
func converse(t *testing.T, a, b *lab.Host, listen string, secret []byte) int {
	ctx := bounded(t)
	listener := open(t, b.Namespace, fabric.Config{Backend: "udp", Listen: listen, Secret: secret})
	go serve(listener)
	c := connect(t, open(t, a.Namespace, fabric.Config{Backend: "udp", Secret: secret}), listener.Addr())
	region, err := listener.Alloc(4096, rma.Read|rma.Write|rma.Atomic)
	labtest.Must(t, err)
	labtest.Must(t, c.round())
	labtest.Must(t, c.Write(ctx, region.Key(), 1234, []byte("written")))
	labtest.Must(t, c.Read(ctx, region.Key(), 0, make([]byte, 8)))
	_, err = c.FetchAdd(ctx, region.Key(), 808, 4242)
	labtest.Must(t, err)
	_, err = c.CompareSwap(ctx, region.Key(), 808, 777, 999)
	labtest.Must(t, errors.Join(err, region.Close()))
	if err := c.Write(ctx, region.Key(), 0, []byte("late")); !errors.Is(err, rma.ErrBadKey) {
		t.Fatal(err)
	}
	sent := c.endpoint.Stats().SentKernel + listener.Stats().SentKernel
	labtest.Must(t, errors.Join(c.endpoint.Close(), listener.Close()))
	return int(sent)
}

func TestDissector(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("tshark is slow to start")
	}
	labtest.NeedTool(t, "tshark")
	nw := labtest.Pair(t, lab.LinkOptions{})
	a, b := nw.Hosts[0], nw.Hosts[1]
	sent := 0
	plain := capture(t, a, func() { sent = converse(t, a, b, ":7640", nil) })
	// This conversation must be recognised without the default port.
	sealed := capture(t, a, func() { sent += converse(t, a, b, ":17000", []byte("a secret of sufficient length, 32")) })

	// A healthy conversation lacks some packets, which the format's samples have.
	samples, err := os.ReadFile("../../internal/transport/udp/wire/testdata/packets.txt")
	labtest.Must(t, err)
	for _, name := range []string{"options", "probe", "accept", "direct-read", "direct-reply"} {
		_, rare, _ := strings.Cut(string(samples), "\n"+name+" ")
		rare, _, _ = strings.Cut(rare, "\n")
		plain = append(plain, frameOf(t, rare))
	}
	tag := strings.Repeat("5a", 16)
	plain = append(plain, frameOf(t, "fa021501"+"0807060504030201"+"00000000"+tag)) // a reset under a Secret

	want := map[string][]string{
		"xfab.type":       {"16", "17", "18", "19", "21", "1", "2", "3"},
		"xfab.by_program": {"1"},
		"xfab.frame":      {"1", "2", "4", "5", "13", "18", "19", "20", "21", "22", "24", "25", "27", "28"},
		"xfab.option":     {"2", "3", "4", "5", "6", "7", "16", "19", "20", "32", "36"},
		"xfab.range.end":  {"200", "400"},
		"xfab.abort":      {"2"},
		"xfab.grant":      {"77"},
		"xfab.address":    {"::ffff:192.0.2.1"},
		"xfab.port":       {"7640"},
		"xfab.verb":       {"4"},
		"xfab.mac":        {tag},
		"xfab.offset":     {"1234", "808"},
		"xfab.length":     {"262144", "61"},
		"xfab.operand":    {"4242", "999"},
		"xfab.expect":     {"777"},
		"xfab.verdict":    {"0", "1"},
		"xfab.data":       {hex.EncodeToString([]byte("written"))},
	}
	fields := []string{"xfab.sealed", "xfab.bad_checksum", "xfab.malformed"}
	for field := range want {
		fields = append(fields, field)
	}
	got := dissect(t, slices.Concat(plain, sealed), fields...)
	for field, values := range want {
		for _, value := range values {
			if !slices.Contains(got[field], value) {
				t.Errorf("no packet has %s = %s", field, value)
			}
		}
	}
	// Batches count as their packets.
	packets, encrypted, bad := len(got["xfab.type"]), len(got["xfab.sealed"]), len(got["xfab.bad_checksum"])+len(got["xfab.malformed"])
	if packets < sent || encrypted < 2*long/1500 || bad > 0 {
		t.Errorf("of %d packets sent, %d were dissected: %d as encrypted and %d as bad", sent, packets, encrypted, bad)
	}

	// Damage is reported and never breaks the script, also under a good checksum.
	const payload = 14 + 20 + 8
	random := rand.New(rand.NewPCG(1, 2))
	var damaged [][]byte
	for _, frame := range plain {
		for i := 0; i < 20 && len(frame) > payload+20 && len(frame) < 300; i++ {
			frame, end := slices.Clone(frame), len(frame)-4
			frame[payload+1+random.IntN(end-payload-1)] = byte(random.IntN(1 << random.IntN(9)))
			if i > 0 {
				binary.LittleEndian.PutUint32(frame[end:], crc32.Checksum(frame[payload:end], crc32.MakeTable(crc32.Castagnoli)))
			}
			damaged = append(damaged, frame)
		}
	}
	if got := dissect(t, damaged, "xfab.bad_checksum", "xfab.malformed"); len(got["xfab.bad_checksum"]) == 0 || len(got["xfab.malformed"]) == 0 {
		t.Errorf("damage went unreported: %v", got)
	}
}
