//go:build ofi && linux && cgo

package ofi

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/test/multiproc"
	"github.com/xfab-io/xfab/rma"
)

// These are the tests of what is this package's own. The conformance suite has the rest.

// A process loads one libfabric for good, so only the sides of a multi-process test do.
func TestMain(m *testing.M) { multiproc.Main(m, 4) }

type side = multiproc.Side

const rxm = "ofi:tcp;ofi_rxm"

// run runs each function in a process and a network namespace of its own.
func run(t *testing.T, backend string, sides ...func(*side)) {
	t.Parallel()
	multiproc.Run(t, multiproc.Setup{Backend: backend, Lab: true}, multiproc.Test{Sides: sides})
}

// buildStrict compiles testdata/strict, and returns the library's path.
func buildStrict(t testing.TB) string {
	if path := os.Getenv("XFAB_TEST_STRICT"); path != "" { // make test-ofi has
		return path
	}
	path := filepath.Join(t.TempDir(), "strict-libfabric.so")
	out, err := exec.Command("sh", "-c", `cc -shared -fPIC -o "$0" testdata/strict/*.c `+
		"-Wl,-Bsymbolic,--version-script=testdata/strict/exports.map -ldl", path).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

// playStrict is run on the stand-in for libfabric.
func playStrict(t *testing.T, backend string, sides ...func(*side)) {
	for i, part := range sides {
		sides[i] = func(s *side) {
			if i == 0 {
				s.Say("library", buildStrict(s.TB))
			}
			s.Must(os.Setenv(libraryVariable, multiproc.Hear[string](s, "library")))
			part(s)
		}
	}
	run(t, backend, sides...)
}

// openFails checks the error of opening an endpoint by s.Config.
func openFails(s *side, kind error, words ...string) {
	s.Helper()
	_, err := fabric.Open(s.Config)
	s.Fails(err, kind, words...)
}

func dialFails(s *side, kind error, words ...string) {
	s.Helper()
	s.Open()
	_, err := s.E.Connect(s.Ctx, s.Address(0), nil)
	s.Fails(err, kind, words...)
}

const targetSize = multiproc.MiB

// target shares memory that begins and ends off a word's edge, and some for atomics.
func target(s *side) {
	s.Listen()
	s.Share("bytes", make([]byte, targetSize+8)[1:][:targetSize+1], rma.Read|rma.Write)
	s.Share("words", make([]byte, 8), multiproc.All)
	s.Echo()
}

// exercise uses every verb on a target.
func exercise(s *side, p *fabric.Peer) {
	s.Ping(p)
	key, words := s.Key("bytes"), s.Key("words")
	for _, c := range [][2]int{{0, 1}, {targetSize, 1}, {2, 59}, {1, 300_001}, {0, targetSize + 1}} {
		data, back := multiproc.Pattern(c[0], c[1]), make([]byte, c[1])
		s.Must(p.Write(s.Ctx, key, int64(c[0]), data))
		s.Must(p.Read(s.Ctx, key, int64(c[0]), back))
		s.Same(fmt.Sprint("the bytes at ", c), back, data)
	}
	was := s.FetchAdd(p, words, 0, 7)
	old, err := p.CompareSwap(s.Ctx, words, 0, was+7, 1<<40)
	s.Must(err)
	multiproc.Equal(s, "the word", [2]uint64{old, s.FetchAdd(p, words, 0, 0)}, [2]uint64{was + 7, 1 << 40})
}

func visitor(s *side) { exercise(s, s.Dial()) }

func wantWords(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q lacks %q", text, word)
		}
	}
}
