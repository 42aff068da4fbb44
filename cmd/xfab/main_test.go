package main

import (
	"strings"
	"testing"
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
