package api

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// portable is what users build on other systems.
var portable = []string{"../cmd/xfab", "../fabric", "../fabric/stream", "../rma", "../xsk"}

// Compiling would find the same errors, after making code of the whole standard library.
func TestOtherSystemsTypeCheck(t *testing.T) {
	for _, target := range []string{"darwin/arm64", "windows/amd64"} {
		t.Run(target, func(t *testing.T) {
			system, arch, _ := strings.Cut(target, "/")
			list := exec.Command("go", append([]string{"list", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap,Standard"}, portable...)...)
			list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+arch), os.Stderr
			out, err := list.Output()
			if err != nil {
				t.Fatal(err)
			}
			checked := map[string]*types.Package{"unsafe": types.Unsafe}
			for listed := json.NewDecoder(bytes.NewReader(out)); listed.More(); {
				p := listedPackage{checked: checked}
				if err := listed.Decode(&p); err != nil {
					t.Fatal(err)
				}
				if checked[p.ImportPath] == nil {
					if checked[p.ImportPath], err = p.check(arch); err != nil {
						t.Fatal(err)
					}
				}
			}
		})
	}
}

// listedPackage is from "go list -deps", which gives a package after those that it imports.
type listedPackage struct {
	ImportPath, Dir string
	GoFiles         []string
	ImportMap       map[string]string
	Standard        bool

	checked map[string]*types.Package
}

func (p *listedPackage) Import(path string) (*types.Package, error) {
	if vendored, ok := p.ImportMap[path]; ok {
		path = vendored
	}
	return p.checked[path], nil
}

func (p *listedPackage) check(arch string) (*types.Package, error) {
	positions, files := token.NewFileSet(), make([]*ast.File, len(p.GoFiles))
	for i, name := range p.GoFiles {
		var err error
		if files[i], err = parser.ParseFile(positions, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution); err != nil {
			return nil, err
		}
	}
	config := types.Config{Importer: p, Sizes: types.SizesFor("gc", arch), IgnoreFuncBodies: p.Standard}
	return config.Check(p.ImportPath, positions, files, nil)
}
