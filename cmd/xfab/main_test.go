package main

import (
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/xfab-io/xfab/fabric"
)

// runCommand runs a command line in this process.
func runCommand(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	status = execute(t.Context(), args, &out, &errs)
	return status, out.String(), errs.String()
}

func TestBadUsageGetsOneLine(t *testing.T) {
	for line, want := range map[string]string{
		"versio":         `xfab: unknown command "versio" (did you mean version?); see 'xfab --help'`,
		"--nope":         `xfab: unknown flag: --nope; see 'xfab --help'`,
		"version --nope": `xfab: unknown flag: --nope; see 'xfab version --help'`,
		"--\x1b[2J":      `xfab: unknown flag: --\x1b[2J; see 'xfab --help'`,
	} {
		status, stdout, stderr := runCommand(t, strings.Fields(line)...)
		if status != exitUsage || stdout != "" || stderr != want+"\n" {
			t.Errorf("xfab %q: status %d, stdout %q, stderr %q; want status 2 and %q", line, status, stdout, stderr, want)
		}
	}
}

// A second argument that no command takes with its first keeps each from running.
func TestNoFlagAnswersInGo(t *testing.T) {
	goWords := regexp.MustCompile(`strconv|time\.|Config|PeerTimeout|invalid (syntax|argument)|\["|%!|[0-9]{12}`)
	values := []string{"", "x", "0", "-1", "1us", "1,5k", "1e99", "99999999T", "99999999h", "a/b"}
	for _, cmd := range newRoot().Commands() {
		cmd.InitDefaultHelpFlag()
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			for _, value := range values {
				args := []string{cmd.Name(), "--" + f.Name + "=" + value, "no/such", "thing"}
				if _, _, stderr := runCommand(t, args...); stderr == "" || goWords.MatchString(stderr) {
					t.Errorf("xfab %q says %q", args, stderr)
				}
			}
		})
	}
}

func TestLeastPeerTimeoutIsTheLibrarys(t *testing.T) {
	for timeout, valid := range map[time.Duration]bool{leastPeerTimeout: true, leastPeerTimeout - 1: false} {
		ep, err := fabric.Open(fabric.Config{Backend: "udp", Listen: "127.0.0.1:0", PeerTimeout: timeout})
		if ep.Close(); errors.Is(err, fabric.ErrInvalid) == valid {
			t.Errorf("a timeout of %v gives %v", timeout, err)
		}
	}
}

func TestEveryCommandHasExamples(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		status, stdout, _ := runCommand(t, cmd.Name(), "--help")
		if !cmd.Hidden && (status != exitDone || !strings.Contains(stdout, "Examples:")) {
			t.Errorf("xfab %s --help: status %d, and no examples in\n%s", cmd.Name(), status, stdout)
		}
	}
}

func TestVersion(t *testing.T) {
	_, byCommand, _ := runCommand(t, "version")
	_, byFlag, _ := runCommand(t, "--version")
	if !strings.HasPrefix(byCommand, "xfab ") || byCommand != byFlag {
		t.Errorf("version printed %q and --version %q", byCommand, byFlag)
	}
}

func TestCompletions(t *testing.T) {
	for _, shell := range []string{"bash", "zsh", "fish"} {
		if status, stdout, _ := runCommand(t, "completion", shell); status != exitDone || !strings.Contains(stdout, "xfab") {
			t.Errorf("no completions for %s: status %d", shell, status)
		}
	}
}
