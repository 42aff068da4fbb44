package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set by the Makefile. A build by "go install" has the module's version instead.
var release string

func init() { commands = append(commands, newVersionCommand) }

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version and how it was built",
		Example: "  xfab version",
		Args:    noArgs,

		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			out := cmd.OutOrStdout()
			_, err := fmt.Fprintln(out, bold.paint(out, "xfab"), version())
			return err
		},
	}
}

func version() string {
	name, tags := release, ""
	if info, ok := debug.ReadBuildInfo(); ok {
		if name == "" && info.Main.Version != "(devel)" {
			name = info.Main.Version
		}
		for _, s := range info.Settings {
			if s.Key == "-tags" && s.Value != "" {
				tags = ", with " + s.Value
			}
		}
	}
	if name == "" {
		name = "devel"
	}
	return fmt.Sprintf("%s (%s, %s/%s%s)", name, runtime.Version(), runtime.GOOS, runtime.GOARCH, tags)
}
