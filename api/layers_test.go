package api

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// layers lists the folders from the top down. A package belongs to the longest
// folder that holds it, and may import only from that folder and from lower layers.
var layers = [][]string{
	{"api", "cmd", "examples", "fabric/test", "vagrant"},
	{"bench"},
	{"fabric/metrics", "fabric/rpc", "fabric/stream"},
	{"fabric"},
	{"fabric/internal/engine", "fabric/ofi", "fabric/verbs"},
	{"fabric/internal/transport/tcp"},
	{"fabric/internal/transport/udp", "fabric/internal/transport/rdma", "fabric/internal/transport/self", "fabric/internal/transport/shm"},
	{"fabric/internal/transport"},
	{"fabric/internal"},
	{"rma", "internal/host"},
	{"bpf", "xsk"},
	{"internal"},
}

// layerOf returns a package's folder in layers, and its depth, which is -1 if it has none.
func layerOf(pkg string) (folder string, depth int) {
	for folder = pkg; folder != "."; folder = path.Dir(folder) {
		if depth = slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, folder) }); depth >= 0 {
			break
		}
	}
	return folder, depth
}

func pointsDown(from, to string) bool {
	fromFolder, fromDepth := layerOf(from)
	toFolder, toDepth := layerOf(to)
	return fromDepth >= 0 && (fromFolder == toFolder || fromDepth < toDepth)
}

// TestImportsPointDown reads the source itself, so that no build tag hides a file.
func TestImportsPointDown(t *testing.T) {
	root, imports := os.DirFS(".."), 0
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value) // the parser has checked it
			if to, ours := strings.CutPrefix(imported, module); ours {
				if imports++; !pointsDown(path.Dir(name), to) {
					t.Errorf("%s imports %s, which is not below it in the table of layers", name, to)
				}
			}
		}
		return nil
	})
	if err != nil || imports == 0 {
		t.Fatalf("%d imports were checked: %v", imports, err)
	}
}

func TestUpwardAndSidewaysImportsAreTold(t *testing.T) {
	for _, edge := range [][2]string{
		{"fabric/internal/transport/udp/wire", "fabric/internal/engine"},
		{"fabric/internal/transport/rdma", "fabric/internal/transport/udp"},
		{"internal/region", "rma"},
		{"unlisted", "internal/mono"},
	} {
		if pointsDown(edge[0], edge[1]) {
			t.Errorf("%s may import %s", edge[0], edge[1])
		}
	}
}
