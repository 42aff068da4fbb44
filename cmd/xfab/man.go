package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/spf13/cobra"
)

func init() { commands = append(commands, newManCommand) }

// newManCommand writes xfab(1) from the commands' own help, so the two cannot differ.
func newManCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "man",
		Short:   "Print the manual page",
		Example: "  xfab man | man -l -",
		Args:    noArgs,

		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := cmd.OutOrStdout().Write(md2man.Render(manual(cmd.Root())))
			return err
		},
	}
}

// manual returns the page as Markdown.
func manual(root *cobra.Command) []byte {
	page := fmt.Appendf(nil, "# XFAB 1 \"\" xfab \"User Commands\"\n# NAME\nxfab - %s\n# SYNOPSIS\n**xfab** *command* [*flags*]\n", root.Short)
	page = fmt.Appendf(page, "# DESCRIPTION\n%s# COMMANDS\n", describeCommand(root))
	for _, cmd := range root.Commands() {
		if cmd.IsAvailableCommand() {
			page = fmt.Appendf(page, "### %s\n%s", cmd.UseLine(), describeCommand(cmd))
		}
	}
	return page
}

func describeCommand(cmd *cobra.Command) string {
	const width = 70
	text := cmp.Or(cmd.Long, cmd.Short+".") + "\n\n"
	for _, table := range []string{cmd.LocalFlags().FlagUsagesWrapped(width), cmd.Example} {
		if table != "" {
			text += "```\n" + strings.TrimRight(table, "\n") + "\n```\n\n"
		}
	}
	return text
}
