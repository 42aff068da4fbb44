// Package bench is the engine of "xfab bench". It uses only the public API of
// package fabric, so it measures what a program gets.
//
// A Client asks a Server to prepare a Spec, runs one pass to warm up and one
// to measure, and joins both sides' counts into a Result. The same Spec can be
// run over kernel TCP, as the baseline.
package bench

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// Op is the operation that a test repeats.
type Op string

// The operations.
const (
	Send   Op = "send"
	Write  Op = "write"
	Read   Op = "read"
	Atomic Op = "atomic" // fetch-add
	Swap   Op = "cas"    // compare-swap
)

// Ops lists the operations.
var Ops = []Op{Send, Write, Read, Atomic, Swap}

func (o Op) onWord() bool { return o == Atomic || o == Swap }

// Test is how the operation is repeated.
type Test string

// The tests. Rate and Bandwidth differ only in their default size and in how they are shown.
const (
	Latency   Test = "lat"  // blocking calls, one at a time
	Rate      Test = "rate" // a window of operations through a Queue
	Bandwidth Test = "bw"
	Idle      Test = "idle" // nothing at all, to see what that costs
)

// Tests lists the tests that the command offers.
var Tests = []Test{Latency, Rate, Bandwidth}

// The bounds of a Spec.
const (
	MaxSize     = 1 << 30
	MaxWindow   = 4096
	MaxParallel = 1024
	MaxPieces   = 1 << 16
)

const (
	wordSize = 8
	// A default window has about windowBytes in flight, in at most windowOps operations.
	windowBytes = 8 << 20
	windowOps   = 256
	// maxVerifiedReads bounds the client's buffers. For the other operations the
	// server needs as much, and so its limit does.
	maxVerifiedReads = 4 << 30
	// maxPiecesInFlight bounds the lists of pieces, on either side. Each takes about pieceBytes, with the endpoint's copy.
	maxPiecesInFlight = 1 << 22
	pieceBytes        = 128
)

// Spec describes one measurement.
type Spec struct {
	Op   Op   `json:"op"`
	Test Test `json:"test"`
	// Size is the bytes of each operation. Zero takes the test's default.
	Size int `json:"size"`
	// Window is how many operations each goroutine keeps in flight. Zero picks one by Size.
	Window int `json:"window"`
	// Parallel is the number of goroutines, and for TCP of connections. Zero is one.
	Parallel int `json:"parallel"`
	// Pieces, if not zero, is how many scattered pieces each operation has, at most one a byte.
	// Atomics and TCP have none.
	Pieces int `json:"pieces,omitzero"`
	// The test ends after Count operations, or if that is zero after Duration.
	Count    int64         `json:"count"`
	Duration time.Duration `json:"duration"`
	// Verify checks every byte and every atomic's result.
	Verify bool `json:"verify"`
	// Register has the server use Register in place of Alloc.
	Register bool `json:"register"`
	// TCP runs the nearest equivalent over kernel TCP.
	TCP bool `json:"tcp"`
}

// Plan returns base for each combination of test, operation and size, with the
// defaults filled in. Atomics have one size, so they appear once for a test,
// and not under Bandwidth where Rate has already measured the same.
func Plan(base Spec, tests []Test, ops []Op, sizes []int) []Spec {
	if len(sizes) == 0 {
		sizes = []int{0}
	}
	var plan []Spec
	for _, base.Test = range tests {
		for _, base.Op = range ops {
			if base.Op.onWord() && base.Test == Bandwidth && slices.Contains(tests, Rate) {
				continue
			}
			for _, base.Size = range sizes {
				if s := base.withDefaults(); !slices.Contains(plan, s) {
					plan = append(plan, s)
				}
			}
		}
	}
	return plan
}

// String names the measurement, as in "send lat 64 B".
func (s Spec) String() string {
	name := fmt.Sprintf("%s %s %s", s.Op, s.Test, FormatSize(s.Size))
	if s.TCP {
		name += " over TCP"
	}
	return name
}

func (s Spec) withDefaults() Spec {
	switch {
	case s.Op.onWord():
		s.Size = wordSize
	case s.Test == Bandwidth:
		s.Size = cmp.Or(s.Size, 1<<20)
	default:
		s.Size = cmp.Or(s.Size, 64)
	}
	if s.Pieces = min(s.Pieces, s.Size); s.Op.onWord() || s.TCP {
		s.Pieces = 0
	}
	if s.streams() {
		s.Window = cmp.Or(s.Window, min(max(windowBytes/s.Size, 2), windowOps))
	} else {
		s.Window = 1
	}
	s.Parallel = cmp.Or(s.Parallel, 1)
	return s
}

// check is also the server's guard against whatever a client sends.
func (s Spec) check() error {
	switch {
	case !slices.Contains(Ops, s.Op) || s.Test != Idle && !slices.Contains(Tests, s.Test):
		return fmt.Errorf("unknown test %q of %q; run the same version of xfab on both sides", s.Test, s.Op)
	case s.Size < 1 || s.Size > MaxSize || s.Op.onWord() && s.Size != wordSize:
		return fmt.Errorf("a size of %d: use 1 B to %s, and %d B for atomics", s.Size, FormatSize(MaxSize), wordSize)
	case s.Window < 1 || s.Window > MaxWindow:
		return fmt.Errorf("a window of %d: use 1 to %d", s.Window, MaxWindow)
	case s.Parallel < 1 || s.Parallel > MaxParallel:
		return fmt.Errorf("%d goroutines: use 1 to %d", s.Parallel, MaxParallel)
	case s.Pieces < 0 || s.Pieces > min(MaxPieces, s.Size) || s.Pieces > 0 && (s.Op.onWord() || s.TCP):
		return fmt.Errorf("%d pieces: use at most %d, and one a byte, and none for atomics or TCP", s.Pieces, MaxPieces)
	case s.piecesInFlight() > maxPiecesInFlight:
		return fmt.Errorf("pieces × window × parallel is over %d; use a smaller --pieces, --window or --parallel", maxPiecesInFlight)
	case s.Op == Read && s.Verify && !s.TCP && int64(s.Size)*int64(s.Window)*int64(s.Parallel) > maxVerifiedReads:
		return fmt.Errorf("verified reads need size × window × parallel bytes, and the limit is %d GiB; "+
			"use a smaller --size, --window or --parallel", maxVerifiedReads>>30)
	}
	return nil
}

func (s Spec) piecesInFlight() int64 { return int64(s.Pieces) * int64(s.Window) * int64(s.Parallel) }

func (s Spec) streams() bool { return s.Test == Rate || s.Test == Bandwidth }

// slots is how many buffers a flow has. Operations whose bytes nobody looks at
// share one, as they do in perftest and iperf3.
func (s Spec) slots() int {
	if s.Verify {
		return s.Window
	}
	return 1
}

// readShifts is how many offsets verified reads take in turn, so that a stale
// or misplaced answer differs from the right one.
const readShifts = 61

// flowBytes is the memory of one flow, in whole cache lines.
func (s Spec) flowBytes() int {
	const line = 64
	if s.Op == Read {
		return (s.Size + readShifts + line - 1) / line * line
	}
	return (s.slots()*s.Size + line - 1) / line * line
}

// serverBytes is about what the server must allocate.
func (s Spec) serverBytes() int64 {
	const perFlow, perOp = 32 << 10, 1 << 10 // a goroutine with its scratch; a posted receive
	data := s.flowBytes()
	if s.TCP {
		request, reply := s.tcpSizes()
		data = request + reply + s.tcpBuffer(request) + s.tcpBuffer(reply)
	}
	return int64(s.Parallel)*int64(data+perFlow+perOp*s.Window) + pieceBytes*s.piecesInFlight()
}
