package labtest

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/lab"
)

const (
	roleVariable   = "XFAB_TEST_ROLE"
	insideVariable = "XFAB_TEST_INSIDE"

	// self names the test binary even for a user who cannot search its directory.
	self = "/proc/self/exe"

	// timeout bounds a wait that only a hang should exhaust.
	timeout = 2 * time.Minute
)

// Roles names what a child process can be asked to do.
type Roles map[string]func(args []string) error

// Main is the body of TestMain in a package that calls Spawn. It does not return.
func Main(m *testing.M, roles Roles) {
	name := os.Getenv(roleVariable)
	if name == "" {
		os.Exit(m.Run())
	}
	err := fmt.Errorf("no role %q was given to labtest.Main", name)
	if role := roles[name]; role != nil {
		err = role(os.Args[1:])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// A Child is the test binary, running one role. Its standard error goes to the
// test's log, and it is killed when the test ends.
type Child struct {
	*lab.Process
	Stdin io.WriteCloser

	t      testing.TB
	stdout *os.File
	lines  *bufio.Reader
}

// Spawn starts a role in n, or in this namespace if n is nil.
func Spawn(t testing.TB, n *lab.Namespace, opt lab.StartOptions, role string, args ...string) *Child {
	t.Helper()
	stdout, w, err := os.Pipe()
	Must(t, err)
	t.Cleanup(func() { _ = stdout.Close() })
	defer func() { _ = w.Close() }()

	cmd := exec.Command(self, args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.Stdout, cmd.Stderr = w, t.Output()
	stdin, err := cmd.StdinPipe()
	Must(t, err)
	start := lab.Start
	if n != nil {
		start = n.Start
	}
	p, err := start(cmd, opt)
	Must(t, err)
	t.Cleanup(p.Kill)
	return &Child{Process: p, Stdin: stdin, t: t, stdout: stdout, lines: bufio.NewReader(stdout)}
}

// ReadLine returns the child's next line of output, without its newline.
func (c *Child) ReadLine() string {
	c.t.Helper()
	Must(c.t, c.stdout.SetReadDeadline(time.Now().Add(timeout)))
	line, err := c.lines.ReadString('\n')
	if err != nil {
		c.t.Fatalf("read a line from child %d: %v", c.Pid(), err)
	}
	return strings.TrimSuffix(line, "\n")
}

// WriteLine sends the child a line of input.
func (c *Child) WriteLine(line string) {
	c.t.Helper()
	_, err := fmt.Fprintln(c.Stdin, line)
	Must(c.t, err)
}

// Isolated moves a test into a process whose every thread is in a new, empty
// namespace. It returns false in the parent, once the child has run the test:
//
//	if !labtest.Isolated(t) {
//		return
//	}
func Isolated(t *testing.T) bool {
	t.Helper()
	if os.Getenv(insideVariable) == t.Name() {
		return true
	}
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	cmd := exec.Command(self, "-test.v", "-test.run="+strings.Join(pattern, "/"),
		fmt.Sprint("-test.short=", testing.Short()), "-test.timeout="+flag.Lookup("test.timeout").Value.String())
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name())
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	p, err := Namespace(t, "isolated").Start(cmd, lab.StartOptions{})
	Must(t, err)
	err = p.Wait()
	switch {
	case err == nil && strings.Contains(out.String(), "--- PASS: "+t.Name()+" "):
		t.Log(out.String())
	case err == nil && strings.Contains(out.String(), "--- SKIP: "+t.Name()+" "):
		t.Skip(out.String())
	default:
		t.Fatalf("in its own namespace: %v\n%s", err, &out)
	}
	return false
}
