package multiproc

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
)

// A Setup is a back end, and where its sides run.
type Setup struct {
	// Name is the subtest's name.
	Name string

	Backend string
	Device  string
	Secret  []byte
	Options map[string]string

	// Lab gives each host a namespace of its own around a bridge. It needs root.
	Lab bool
	// TC runs the lab's agents in tc mode, so that "auto" receives by a ring.
	TC bool
	// Warm has Dial move its peer's bulk to TCP, which otherwise takes 256 KiB of long transfers.
	Warm bool
	// Far starts a program on another machine, where every host but the first
	// then is. With neither Lab nor Far, all sides share this machine's loopback.
	Far *Far
	// Scale says how many times slower than a bare machine the sides are.
	Scale float64
}

// Far describes a second machine.
type Far struct {
	// Launcher is the start of a shell command, such as "ssh node2".
	Launcher string
	// Binary is the test binary's path there.
	Binary string
	// NearIP and FarIP are where each machine listens, or empty for everywhere.
	NearIP, FarIP string
	// Cut and Mend are shell commands, run here, that part and join the machines.
	Cut, Mend string
}

// Hardware reports whether the back end is other than the native protocol.
func (s Setup) Hardware() bool {
	return !slices.Contains([]string{"auto", "xdp", "udp", "shm", "tcp"}, s.Backend)
}

// Loopback reports whether all sides share this machine's loopback.
func (s Setup) Loopback() bool { return !s.Lab && s.Far == nil }

// Time stretches a duration to the speed of the sides.
func (s Setup) Time(d time.Duration) time.Duration {
	return time.Duration(float64(d) * max(s.Scale, 1))
}

// Count shrinks a number of repetitions to the speed of the sides, and for -short.
func (s Setup) Count(n int) int {
	if testing.Short() {
		n /= 4
	}
	return max(int(float64(n)/max(s.Scale, 1)), 8)
}

// Sides are the parts of a test. The first is the one that Dial reaches.
type Sides []func(*Side)

// A Test is one test.
type Test struct {
	Sides Sides
	// Hosts gives each side's host, counting from 0. By default each has its own.
	Hosts []int
	// Cuts says that a side calls Cut. The test is skipped where no link can be cut.
	Cuts bool
	// Prepare is given a Lab's network before the sides start, to add faults.
	Prepare func(testing.TB, *lab.Network)
	// Long says that the test may take minutes on a loaded machine.
	Long bool
}

func (sc Test) host(side int) int {
	if sc.Hosts == nil {
		return side
	}
	return sc.Hosts[side]
}

// hangTimeout bounds a test. Only a hang should exhaust it.
func (sc Test) hangTimeout(setup Setup) time.Duration {
	if sc.Long {
		return setup.Time(6 * time.Minute)
	}
	return setup.Time(90 * time.Second)
}

// A sideArgs is the first line of a side's input.
type sideArgs struct {
	Test  string
	Short bool
	Setup Setup
	Side  int
	IP    string
}

// sideArgument is a side's whole command line, which so survives any launcher's quoting.
const sideArgument = "test-side"

var (
	mine  *sideArgs // nil in the directing process
	input = bufio.NewReader(os.Stdin)
)

// Main is the body of TestMain. Unless -parallel is given, that many tests
// play at once, since they mostly wait. It does not return.
func Main(m *testing.M, parallel int) {
	defaults := []string{fmt.Sprint("-test.parallel=", parallel)}
	if len(os.Args) == 2 && os.Args[1] == sideArgument {
		line, err := input.ReadBytes('\n')
		if err == nil {
			err = json.Unmarshal(line, &mine)
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "read this side's sideArgs:", err)
			os.Exit(2)
		}
		os.Args, defaults = os.Args[:1], mine.flags()
	}
	os.Args = slices.Insert(os.Args, 1, defaults...)
	flag.Parse()
	os.Exit(m.Run())
}

func (tk *sideArgs) flags() []string {
	var parts []string
	for part := range strings.SplitSeq(tk.Test, "/") {
		parts = append(parts, "^"+regexp.QuoteMeta(part)+"$")
	}
	pattern := strings.Join(parts, "/")
	flags := []string{"-test.v", fmt.Sprint("-test.short=", tk.Short)}
	if strings.HasPrefix(tk.Test, "Benchmark") {
		return append(flags, "-test.run=^$", "-test.benchtime=1x", "-test.bench="+pattern)
	}
	return append(flags, "-test.run="+pattern)
}

// RunAll runs the test as one subtest for each setup. They run in parallel
// with other tests, except on a Far machine, whose link all would share.
func RunAll(t *testing.T, setups []Setup, sc Test) {
	if mine != nil {
		setups = []Setup{mine.Setup}
	}
	parallel := setups[0].Far == nil
	if parallel {
		t.Parallel()
	}
	for _, setup := range setups {
		t.Run(setup.Name, func(t *testing.T) {
			if parallel {
				t.Parallel()
			}
			Run(t, setup, sc)
		})
	}
}

// Run runs the test and returns what its sides said. In a side's process it
// does not return, so a test or subtest runs one test.
func Run(t testing.TB, setup Setup, sc Test) *Notes {
	if mine != nil {
		runSide(t, sc.Sides[mine.Side], sc.hangTimeout(mine.Setup))
		t.SkipNow()
	}
	return supervise(t, setup, sc)
}
