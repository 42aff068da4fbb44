package main

import (
	"fmt"
	"io"
	"net"
	"strings"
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
	if d.Program != 0 {
		if s, err := agent.Query(d.Index); err == nil {
			return "up, " + s.Mode + " mode"
		}
		return "taken by the XDP program " + d.ProgramName()
	}
	if why := unused(d); why != "" {
		return "of no use: " + why
	}
	mode, _ := d.AutoMode()
	text := "would try " + mode + " mode"
	if note := caveat(d); note != "" {
		text += "; " + note
	}
	return text
}

const unusedRemedy = "for AF_XDP, put the address on a device of its own"

// unused says why no endpoint would ever ask the interface's agent, if so.
func unused(d agent.Device) string {
	switch {
	case agent.Stacked(d.Kind):
		return fmt.Sprintf("programs use kernel UDP on %s devices", d.Kind)
	case agent.Stacked(d.MasterKind):
		return fmt.Sprintf("programs use kernel UDP on the ports of %s devices", d.MasterKind)
	}
	return ""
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

func oneInterface(_ *cobra.Command, args []string) error {
	if len(args) > 1 {
		return usagef("give one interface at a time, not %s", strings.Join(args, " and "))
	}
	return nil
}

func completeInterface(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	var names []string
	if len(args) == 0 {
		devices, _ := candidates() // nothing to offer
		for _, d := range devices {
			names = append(names, d.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
