//go:build linux

package conformance

import (
	"cmp"
	"errors"
	"flag"
	"os"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric/test/multiproc"
)

var (
	chosen = multiproc.Setup{Options: map[string]string{}}
	far    multiproc.Far
)

func init() {
	flag.StringVar(&chosen.Backend, "backend", "", "test this back end alone, in place of the native ones")
	flag.StringVar(&chosen.Device, "device", "", "Config.Device, with -backend")
	flag.Func("option", "`key=value` for Config.Options, with -backend; may be repeated", func(text string) error {
		key, value, found := strings.Cut(text, "=")
		if !found {
			return errors.New("write it as key=value")
		}
		chosen.Options[key] = value
		return nil
	})
	flag.BoolVar(&chosen.Lab, "lab", false, "with -backend, put each side in a network namespace, not on loopback")
	flag.StringVar(&far.Launcher, "far", "", "with -backend, the `command` that starts a program on a second machine, such as 'ssh node2'")
	flag.StringVar(&far.Binary, "far-binary", "", "the `path` of this test binary there (default: as here)")
	flag.StringVar(&far.NearIP, "near-ip", "", "this machine's `address` on the fabric (default: as Endpoint.Addr finds it)")
	flag.StringVar(&far.FarIP, "far-ip", "", "the second machine's `address` on the fabric (default: likewise)")
	flag.StringVar(&far.Cut, "cut", "", "a shell `command` that cuts the link between the machines")
	flag.StringVar(&far.Mend, "mend", "", "a shell `command` that undoes -cut")
	flag.Float64Var(&chosen.Scale, "scale", 1, "stretch waits and shrink counts by this `factor`, for slow machines")
}

func TestMain(m *testing.M) { multiproc.Main(m, 12) }

// setups returns what the flags ask for.
func setups(t *testing.T) []multiproc.Setup {
	switch {
	case chosen.Backend == "" && (chosen.Lab || chosen.Device != "" || len(chosen.Options) > 0 || far != multiproc.Far{}):
		t.Fatal("these flags describe one back end; name it with -backend")
	case far.Launcher == "" && far != multiproc.Far{}:
		t.Fatal("these flags describe a second machine; say how to reach it with -far")
	case far.Launcher != "" && chosen.Lab:
		t.Fatal("-far and -lab are two places to run; give one")
	case (far.Cut == "") != (far.Mend == ""):
		t.Fatal("-cut and -mend go together")
	case chosen.Backend != "":
		setup := chosen
		setup.Name = strings.ReplaceAll(setup.Backend, "/", "_")
		if far.Launcher != "" {
			self, _ := os.Executable() // if it is unknown, starting the first side says so
			there := far
			there.Binary = cmp.Or(far.Binary, self)
			setup.Far = &there
		}
		return []multiproc.Setup{setup}
	}
	all := []multiproc.Setup{
		{Name: "udp", Backend: "udp"},
		{Name: "secret", Backend: "auto", Lab: true, Warm: true, Secret: []byte("the conformance suite's own secret")},
		{Name: "shm", Backend: "shm"},
		{Name: "shm-secret", Backend: "shm", Secret: []byte("the conformance suite's own secret")},
		{Name: "tcp", Backend: "tcp", Warm: true},
		{Name: "xdp", Backend: "xdp", Lab: true},
		{Name: "auto", Backend: "auto", Lab: true, Warm: true},
		{Name: "ring", Backend: "auto", Lab: true, TC: true},
	}
	for i := range all {
		all[i].Scale = chosen.Scale
	}
	if testing.Short() {
		return all[:3]
	}
	return all
}

type side = multiproc.Side

const (
	kib = multiproc.KiB
	mib = multiproc.MiB
	all = multiproc.All
)

var (
	pattern  = multiproc.Pattern
	word     = multiproc.Word
	anything = multiproc.Any
)

// run runs each function in a process and on a host of its own.
func run(t *testing.T, sides ...func(*side)) { runTest(t, multiproc.Test{Sides: sides}) }

func runTest(t *testing.T, sc multiproc.Test) { multiproc.RunAll(t, setups(t), sc) }

// target is a side that shares size zeroed bytes as "key", answers pings, and
// does nothing else.
func target(size int) func(*side) {
	return func(s *side) {
		s.Listen()
		s.Share("key", make([]byte, size), all)
		s.Echo()
	}
}

// sizes straddle the edges of a word, a packet, the eager limit and a GSO batch.
var sizes = []int{0, 1, 7, 8, 63, 64, 65, 1023, 1399, 1472, 1500, 4097, 16*kib - 1, 16 * kib, 16*kib + 1, 64*kib + 3, mib + 5}
