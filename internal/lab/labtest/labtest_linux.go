package labtest

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
)

// Skip skips a test that this machine cannot run. With XFAB_REQUIRE_ROOT=1,
// which CI sets, it fails the test instead.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("XFAB_REQUIRE_ROOT") == "1" {
		t.Fatalf("%s, and XFAB_REQUIRE_ROOT=1 forbids skipping", reason)
	}
	t.Skip(reason)
}

// NeedRoot calls Skip unless this process is root and may make network namespaces.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Skip(t, "needs root, to make network namespaces and attach XDP programs")
	}
	n, err := lab.NewNamespace("probe")
	if err != nil {
		Skip(t, "needs CAP_SYS_ADMIN and CAP_NET_ADMIN: "+err.Error())
	}
	n.Close()
}

// NeedTool calls Skip unless the program is installed.
func NeedTool(t testing.TB, program string) {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		Skip(t, "needs the program "+program)
	}
}

// Must fails the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Namespace makes an empty namespace that ends with the test.
func Namespace(t testing.TB, name string) *lab.Namespace {
	t.Helper()
	NeedRoot(t)
	n, err := lab.NewNamespace(name)
	return keep(t, n, err)
}

// Pair is lab.NewPair for the length of the test.
func Pair(t testing.TB, opt lab.LinkOptions) *lab.Network {
	t.Helper()
	NeedRoot(t)
	nw, err := lab.NewPair(opt)
	return keep(t, nw, err)
}

// Bridged is lab.NewBridged for the length of the test.
func Bridged(t testing.TB, hosts int, opt lab.LinkOptions) *lab.Network {
	t.Helper()
	NeedRoot(t)
	nw, err := lab.NewBridged(hosts, opt)
	return keep(t, nw, err)
}

// Routed is lab.NewRouted for the length of the test.
func Routed(t testing.TB, hosts int, opt lab.LinkOptions) *lab.Network {
	t.Helper()
	NeedRoot(t)
	nw, err := lab.NewRouted(hosts, opt)
	return keep(t, nw, err)
}

func keep[T interface{ Close() }](t testing.TB, made T, err error) T {
	t.Helper()
	Must(t, err)
	t.Cleanup(made.Close)
	return made
}

// Run runs a program such as nft or tc in n, and returns what it printed.
func Run(t testing.TB, n *lab.Namespace, program string, args ...string) string {
	t.Helper()
	NeedTool(t, program)
	var out bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	p, err := n.Start(cmd, lab.StartOptions{})
	if err == nil {
		err = p.Wait()
	}
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, &out)
	}
	return out.String()
}
