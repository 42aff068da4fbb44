package api

import (
	"flag"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	module  = "github.com/xfab-io/xfab/"
	listing = "listing.txt"
)

// kept names the packages whose API is kept for good, as they build for Linux.
var kept = []string{"fabric", "fabric/metrics", "fabric/ofi", "fabric/rpc", "fabric/stream", "fabric/verbs", "rma", "xsk"}

var update = flag.Bool("update", false, "add what is new to the listing; nothing is ever taken out")

func TestListing(t *testing.T) {
	text, err := os.ReadFile(listing)
	if err != nil {
		t.Fatal(err)
	}
	listed, exported := linesOf(text), exportedNow(t)
	for _, line := range missing(listed, exported) {
		t.Errorf("an incompatible change: this is gone or different:\n\t%s", line)
	}
	added := missing(exported, listed)
	for _, line := range added {
		if strings.Contains(line, "internal/") {
			t.Errorf("users cannot name an internal type:\n\t%s", line)
		} else if !*update {
			t.Errorf("this is newly exported; if it is to be kept for good, run \"make api\":\n\t%s", line)
		}
	}
	if *update && !t.Failed() {
		if err := os.WriteFile(listing, []byte(strings.Join(exported, "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
}

// Editing the listing lets a change through only while no release has had that line.
func TestNothingReleasedIsUnlisted(t *testing.T) {
	tag, err := exec.Command("git", "describe", "--tags", "--abbrev=0", "--match", "v[0-9]*").Output()
	if err != nil {
		t.Skip("no release is tagged in this checkout's history")
	}
	released, err := exec.Command("git", "show", strings.TrimSpace(string(tag))+":./"+listing).Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, line := range missing(linesOf(released), exportedNow(t)) {
		t.Errorf("an incompatible change: this is gone or different since %s\t%s", tag, line)
	}
}

func TestIncompatibleChangesAreTold(t *testing.T) {
	for _, c := range []struct {
		before, after string
		compatible    bool
	}{
		{"func F(a int) (err error)", "func F(b int) error; func G()", true},
		{"type T struct{ A int }", "type T struct{ B, A, c int }; func (T) M()", true},
		{"type T struct{ a int }", "type T struct{ a []int }", true},
		{"func F()", "func f()", false},
		{"func F(int)", "func F(int, ...int)", false},
		{"const C = 1", "const C = 2", false},
		{"const C = 1", "const C int = 1", false},
		{"var V error", "var V any", false},
		{"type T uint8", "type T uint16", false},
		{"type T struct{ A int }", "type T struct{ A int64 }", false},
		{"type T struct{ A int }", "type T struct{ A int; b []int }", false},
		{"type T struct{ A int `json:\"a\"` }", "type T struct{ A int }", false},
		{"type T int; func (T) M()", "type T int; func (*T) M()", false},
		{"type I interface{ M() }", "type I interface{ M(); N() }", false},
	} {
		if gone := missing(featuresOf(t, c.before), featuresOf(t, c.after)); (gone == nil) != c.compatible {
			t.Errorf("from %s to %s, this goes: %q", c.before, c.after, gone)
		}
	}
}

func featuresOf(t *testing.T, source string) []string {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "", "package p; "+source, 0)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := (&types.Config{IgnoreFuncBodies: true}).Check("p", files, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return features(pkg)
}

// exportedNow reads the compiler's own account of the packages.
func exportedNow(t *testing.T) (lines []string) {
	files := map[string]string{}
	load := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
	list := exec.Command("go", "list", "-export", "-f", "{{.ImportPath}} {{.Export}}")
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux"), os.Stderr
	for _, dir := range kept {
		list.Args = append(list.Args, module+dir)
		_, _ = os.ReadDir("../" + dir) // so that "go test" forgets its cached result when a file there changes
	}
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, line := range linesOf(out) {
		path, file, _ := strings.Cut(line, " ")
		files[path] = file
		pkg, err := load.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		lines = append(lines, features(pkg)...)
	}
	return lines
}

func linesOf(text []byte) []string {
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
}

// missing returns the lines of want that are not in have.
func missing(want, have []string) (lines []string) {
	for _, line := range want {
		if !slices.Contains(have, line) {
			lines = append(lines, line)
		}
	}
	return lines
}
