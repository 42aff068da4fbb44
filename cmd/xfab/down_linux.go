package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/vishvananda/netlink"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/agent"
)

func init() { commands = append(commands, newDownCommand) }

func newDownCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down IFACE...",
		Short: "Take xfab off interfaces",
		Long: `Ends the agent of each IFACE and detaches its program. Running programs move to
kernel UDP without loss. Repeating it is harmless.`,
		Example:           "  sudo xfab down eth0",
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: completeInterface,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				var err error
				for _, name := range args {
					err = cmp.Or(err, down(cmd.OutOrStdout(), name))
				}
				return err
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
	filters, _ := bpf.ReadFilters(device.Index, netlink.HANDLE_MIN_INGRESS) // as good as none
	switch {
	case errors.Is(err, agent.ErrNoAgent) && filters.Own != 0:
		if err := bpf.RemoveFilter(device.Index); err != nil {
			return fmt.Errorf("remove the tc filter that a killed agent left on %s: %w", device.Name, err)
		}
		fmt.Fprintf(out, "%s has no agent; the tc filter that one left is removed\n", name)
	case errors.Is(err, agent.ErrNoAgent) && device.Program != 0:
		fmt.Fprintf(out, "%s has no agent; its XDP program %s is left alone\n", name, device.ProgramName())
	case errors.Is(err, agent.ErrNoAgent):
		fmt.Fprintf(out, "%s has no agent; nothing was changed\n", name)
	case err != nil:
		return err
	case len(s.Rings) > 0:
		fmt.Fprintf(out, "xfab is off %s; the programs that held %s and %s go on by kernel UDP\n", name, plural(len(s.Owners), "queue"), plural(len(s.Rings), "ring"))
	case len(s.Owners) > 0:
		fmt.Fprintf(out, "xfab is off %s; the programs that held %s go on by kernel UDP\n", name, plural(len(s.Owners), "queue"))
	default:
		fmt.Fprintf(out, "xfab is off %s\n", name)
	}
	return nil
}
