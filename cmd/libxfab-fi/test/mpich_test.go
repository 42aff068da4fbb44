//go:build provider && linux

package test

import (
	"flag"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var mpich = flag.String("mpich", "", "the `folder` in which MPICH is installed")

func TestMPICH(t *testing.T) {
	if *mpich == "" {
		t.Skip("run make test-provider-mpich")
	}
	for _, source := range []string{"mpi.c", "onesided.c"} {
		t.Run(source, func(t *testing.T) {
			lib := *mpich + "/lib"
			program := compile(t, "cc", source, "-I"+*mpich+"/include", "-L"+lib, "-Wl,-rpath,"+lib, "-lmpi")
			nw := labtest.Bridged(t, 2, lab.LinkOptions{})
			useXDP(t, nw) // which also fails the test if MPICH goes another way
			cmd, err := nw.MPICHRun(*mpich, t.TempDir(), 2, program)
			labtest.Must(t, err)
			out := start(t, nw.Hosts[0], cmd, "FI_PROVIDER=xfab", "MPIR_CVAR_CH4_NETMOD=ofi").succeed()
			if strings.Count(out, ": right") != 4 || strings.Contains(out, "xfab:") {
				t.Error("a rank did not finish, or the provider complained")
			}
		})
	}
}
