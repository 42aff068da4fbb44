package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/internal/host/agent"
)

func init() { commands = append(commands, newDownCommand) }

func newDownCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down IFACE",
		Short: "Take xfab off an interface",
		Long: `Ends the agent of IFACE and detaches its XDP program. Running programs move to
kernel UDP without loss. Repeating it is harmless.`,
		Example:           "  sudo xfab down eth0",
		Args:              oneInterface,
		ValidArgsFunction: completeInterface,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				return down(cmd.OutOrStdout(), args[0])
			}
			agents, _ := agent.List() // only a hint
			names := []string{"none is up"}
			for i, s := range agents {
				names = append(names[:i], s.Interface+" is up")
			}
			return usagef("name the interface (%s)", strings.Join(names, ", "))
		},
	}
}

func down(out io.Writer, name string) error {
	device, err := agent.FindDevice(name)
	if err != nil {
		return err
	}
	name = bold.paint(out, oneLine(device.Name))
	s, err := agent.Down(device.Index)
	switch {
	case errors.Is(err, agent.ErrNoAgent) && device.Program != 0:
		fmt.Fprintf(out, "%s has no agent; its XDP program %s is left alone\n", name, device.ProgramName())
	case errors.Is(err, agent.ErrNoAgent):
		fmt.Fprintf(out, "%s has no agent; nothing was changed\n", name)
	case err != nil:
		return err
	case len(s.Owners) > 0:
		fmt.Fprintf(out, "xfab is off %s; the programs that held %s go on by kernel UDP\n", name, plural(len(s.Owners), "queue"))
	default:
		fmt.Fprintf(out, "xfab is off %s\n", name)
	}
	return nil
}
