package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
)

func init() { commands = append(commands, newManCommand) }

// newManCommand writes xfab(1) from the commands' own help, so the two cannot differ.
func newManCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "man",
		Short:   "Print the manual page",
		Example: "  xfab man | man -l -",
		Args:    cobra.NoArgs,

		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := io.WriteString(cmd.OutOrStdout(), manual(cmd.Root()))
			return err
		},
	}
}

func manual(root *cobra.Command) string {
	var b strings.Builder
	fmt.Fprintf(&b, ".TH XFAB 1 \"\" xfab \"User Commands\"\n.SH NAME\nxfab \\- %s\n", roff(root.Short))
	b.WriteString(".SH SYNOPSIS\n.B xfab\n.I command\n.RI [ flags ]\n.SH DESCRIPTION\n")
	describeCommand(&b, root)
	b.WriteString(".SH COMMANDS\n")
	for _, cmd := range root.Commands() {
		if cmd.IsAvailableCommand() {
			fmt.Fprintf(&b, ".SS %s\n", roff(cmd.UseLine()))
			describeCommand(&b, cmd)
		}
	}
	return b.String()
}

func describeCommand(b *strings.Builder, cmd *cobra.Command) {
	const width = 70
	text := cmd.Long
	if text == "" {
		text = cmd.Short + "."
	}
	for paragraph := range strings.SplitSeq(strings.TrimSpace(text), "\n\n") {
		fmt.Fprintf(b, ".PP\n%s\n", roff(paragraph))
	}
	for _, table := range []string{cmd.LocalFlags().FlagUsagesWrapped(width), cmd.Example} {
		if table != "" {
			fmt.Fprintf(b, ".PP\n.nf\n%s\n.fi\n", roff(strings.TrimRight(table, "\n")))
		}
	}
}

// roff keeps text from being read as requests or escapes, and flags fit to paste.
var roff = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, ".", `\&.`, "µ", `\(mc`).Replace
