// Command xfab prepares a host for xfab, shows what it is doing, and measures it.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// The exit statuses.
const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2
)

// commands builds the subcommands. Each one's file adds its own from init.
var commands []func() *cobra.Command

func main() {
	// The first signal asks the command to clean up and return; a second one kills.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	context.AfterFunc(ctx, stop)
	os.Exit(execute(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// execute runs one command line and returns its exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := newRoot()
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Whatever fails before a command starts is cobra's complaint about the command line.
	started := false
	for _, cmd := range root.Commands() {
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				started = true
				return run(cmd, args)
			}
		}
	}

	cmd, err := root.ExecuteContextC(ctx)
	if child, ok := errors.AsType[childError](err); ok && child.status == exitUsage {
		fmt.Fprintf(stderr, "xfab: %s\n", explain(err))
		return exitUsage
	}
	switch {
	case err == nil:
		return exitDone
	case errors.Is(err, errReported):
		return exitFailed
	case !started || errors.As(err, new(usageError)):
		fmt.Fprintf(stderr, "xfab: %s; see '%s --help'\n", explain(err), cmd.CommandPath())
		return exitUsage
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		fmt.Fprintln(stderr, "xfab: interrupted")
		return exitFailed
	default:
		fmt.Fprintf(stderr, "xfab: %s\n", explain(err))
		return exitFailed
	}
}

// explain returns err as one line, without the library's own "xfab: ".
func explain(err error) string {
	return oneLine(strings.Replace(err.Error(), "xfab: ", "", 1))
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "xfab",
		Short: "Messages and remote memory access at kernel-bypass latency",
		Long: `xfab gives programs messages and remote memory access at kernel-bypass latency.
This command prepares a host for it, shows what it is doing, and measures it.

Exit status: 0 done, 1 failed, 2 bad usage.`,
		Example: `  sudo xfab bench --local    measure this machine, in private namespaces
  sudo xfab up eth0          let programs use AF_XDP on eth0
  xfab bench                 serve benchmarks, and on another host:
  xfab bench HOST            run them`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
		Args:          knownCommand,
		RunE:          func(cmd *cobra.Command, _ []string) error { return cmd.Help() },

		SuggestionsMinimumDistance: 2,
	}
	root.SetFlagErrorFunc(explainFlagError)
	root.SetVersionTemplate("xfab {{.Version}}\n")
	for _, build := range commands {
		root.AddCommand(build())
	}
	return root
}

// knownCommand replaces cobra's check, whose suggestions take several lines.
func knownCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if near := root.SuggestionsFor(args[0]); len(near) > 0 {
		return usagef("unknown command %q (did you mean %s?)", args[0], strings.Join(near, " or "))
	}
	return usagef("unknown command %q", args[0])
}

// errReported fails a command whose output has already said why.
var errReported = errors.New("failed")

// usageError is a mistake on the command line.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// usagef returns an error that ends the command with exitUsage.
func usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}
