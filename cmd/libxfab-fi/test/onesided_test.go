//go:build provider && linux

package test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// TestOneSided runs Open MPI with the options that the manual gives.
func TestOneSided(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../../../docs/libfabric.md")
	labtest.Must(t, err)
	options := regexp.MustCompile(`(?s)\nmpirun --host \S+ (.*?) \./program`).FindSubmatch(manual)
	if options == nil {
		t.Fatal("the manual has no mpirun command")
	}
	args := strings.Fields(strings.ReplaceAll(string(options[1]), `\`, ""))
	nw := labtest.Bridged(t, 2, lab.LinkOptions{})
	useXDP(t, nw)
	cmd, err := nw.MPIRun(t.TempDir(), 2, append(args, compile(t, "mpicc", "onesided.c"))...)
	labtest.Must(t, err)
	if out := start(t, nw.Hosts[0], cmd).succeed(); strings.Count(out, "of 4: right") != 4 || strings.Contains(out, "xfab:") {
		t.Error("a rank did not finish, or the provider complained")
	}
}
