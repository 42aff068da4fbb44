package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

func TestPut(t *testing.T) {
	printed, out := io.Pipe()
	go func() { out.CloseWithError(serve(t.Context(), fabric.Config{Listen: "127.0.0.1:0"}, out)) }()
	lines := bufio.NewScanner(printed)
	if !lines.Scan() {
		t.Fatal(lines.Err())
	}
	addr := strings.TrimPrefix(lines.Text(), "listening at ")
	file := filepath.Join(t.TempDir(), "blob")

	labtest.Must(t, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, 64<<20+1)))
	if err := putFile(t.Context(), fabric.Config{}, addr, file); !errors.Is(err, fabric.ErrPeerClosed) {
		t.Errorf("too long a blob: %v", err)
	}
	for _, blob := range [][]byte{nil, bytes.Repeat([]byte("a blob "), 1<<17)} {
		labtest.Must(t, os.WriteFile(file, blob, 0o600))
		labtest.Must(t, putFile(t.Context(), fabric.Config{}, addr, file))
		if want := fmt.Sprintf("%d bytes, SHA-256 %x", len(blob), sha256.Sum256(blob)); !lines.Scan() || lines.Text() != want {
			t.Errorf("the server said %q, want %q", lines.Text(), want)
		}
	}
}

func TestBothSidesTakeUnder40Lines(t *testing.T) {
	source, err := os.ReadFile("blob.go")
	labtest.Must(t, err)
	_, code, _ := strings.Cut(string(source), "\n)\n")
	if n := strings.Count(code, "\n"); n == 0 || n >= 40 {
		t.Errorf("%d lines follow the imports", n)
	}
}
