package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/internal/host/agent"
)

// candidates lists the interfaces that can take the program.
func candidates() ([]agent.Device, error) {
	all, err := agent.Devices()
	var ethernet []agent.Device
	for _, d := range all {
		if d.MAC != nil {
			ethernet = append(ethernet, d)
		}
	}
	return ethernet, err
}

func newTable(out io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(out, 0, 0, 2, ' ', 0) }

func listInterfaces(out io.Writer) error {
	devices, err := candidates()
	if err != nil {
		return err
	}
	if len(devices) == 0 {
		fmt.Fprintln(out, "There is no Ethernet interface here, so programs use kernel UDP.")
		return nil
	}
	table := newTable(out)
	fmt.Fprintln(table, "INTERFACE\tDRIVER\tADDRESS\tMTU\tQUEUES\tXFAB")
	for _, d := range devices {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%d\t%s\n", oneLine(d.Name), oneLine(d.Driver), firstAddress(d), d.MTU, d.Queues, oneLine(prospect(d)))
	}
	table.Flush()
	if isTerminal(out) {
		fmt.Fprintln(out, "\nNothing was changed. Choose one with: sudo xfab up IFACE")
	}
	return nil
}

func firstAddress(d agent.Device) string {
	addrs, _ := (&net.Interface{Index: d.Index}).Addrs() // it may have just gone
	for _, a := range addrs {
		if ip, ok := a.(*net.IPNet); ok && ip.IP.IsGlobalUnicast() {
			return ip.IP.String()
		}
	}
	return "-"
}

// prospect says what "xfab up" has done to an interface, or would.
func prospect(d agent.Device) string {
	if s, err := agent.Query(d.Index); err == nil {
		return "up, " + s.Mode + " mode"
	}
	if why, _ := unused(d); why != "" {
		return "of no use: " + why
	}
	mode, _ := d.AutoMode()
	if d.Program != 0 {
		return "would try tc mode, beside the XDP program " + d.ProgramName()
	} else if d.NeedsTC() != "" {
		mode = agent.TC
	}
	text := "would try " + mode + " mode"
	if note := caveat(d); note != "" {
		text += "; " + note
	}
	return text
}

// unused says why no endpoint would ever ask the interface's agent, if so.
func unused(d agent.Device) (why, remedy string) {
	master, err := net.InterfaceByIndex(d.Master)
	if err != nil || !agent.Stacked(d.MasterKind) {
		return "", ""
	}
	return fmt.Sprintf("it is a port of the %s %s", d.MasterKind, master.Name), "sudo xfab up " + master.Name
}

// caveat says why an agent on the interface would carry nothing just now.
func caveat(d agent.Device) string {
	if !d.Up {
		return fmt.Sprintf("its link is down (ip link set %s up)", d.Name)
	}
	if master, err := net.InterfaceByIndex(d.Master); err == nil {
		return fmt.Sprintf("it is part of %s, which routes lead to instead", master.Name)
	}
	return ""
}

func completeInterface(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	var names []string
	devices, _ := candidates() // nothing to offer
	for _, d := range devices {
		if !slices.Contains(args, d.Name) {
			names = append(names, d.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
