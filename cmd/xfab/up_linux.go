package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/host/agent"
)

func init() { commands = append(commands, newUpCommand) }

// leastQuota is what one queue locks at an MTU of 1500.
const leastQuota = 6 << 20

type upFlags struct {
	agent.Config
	quota      string
	foreground bool
}

func newUpCommand() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "up [IFACE]",
		Short: "Let programs use AF_XDP on an interface",
		Long: `Attaches xfab's XDP program to IFACE and leaves an agent running, from which
programs get AF_XDP sockets. Running programs move to them without loss. All other
traffic passes as before, and xfab's own still obeys the firewall, routes and IPsec.

Root is always served. Members of --group need no privilege, and gain the power
to send any frame on IFACE.

Without IFACE it lists the interfaces and changes nothing. Repeating it is harmless.`,
		Example: `  xfab up                              list the interfaces
  sudo xfab up eth0                    for root's programs
  sudo xfab up eth0 --group xfab       and those of the group xfab
  sudo xfab up eth0 --foreground --metrics localhost:9640`,
		Args:              oneInterface,
		ValidArgsFunction: completeInterface,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(); err != nil {
				return err
			}
			if len(args) == 0 {
				return listInterfaces(cmd.OutOrStdout())
			}
			f.Interface = args[0]
			return up(cmd, &f)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Mode, "mode", agent.Auto, "attach in the driver (native), above it (generic), or where it does least harm (auto)")
	flags.StringVar(&f.Group, "group", "", "also serve the members of this `GROUP`, a name or a number")
	flags.StringVar(&f.quota, "quota", "256MiB", "`SIZE` of the memory that one member's sockets may lock")
	flags.StringVar(&f.Metrics, "metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics")
	flags.BoolVar(&f.foreground, "foreground", false, "be the agent, logging to standard error, until interrupted")
	modes := []string{agent.Auto, agent.Native, agent.Generic}
	_ = cmd.RegisterFlagCompletionFunc("mode", cobra.FixedCompletions(modes, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	for _, name := range []string{"group", "quota", "metrics"} {
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.NoFileCompletions)
	}
	return cmd
}

func (f *upFlags) check() (err error) {
	switch f.Mode = strings.ToLower(f.Mode); f.Mode {
	case agent.Auto, agent.Native, agent.Generic:
	default:
		return usagef("--mode %q: use auto, native or generic", f.Mode)
	}
	if f.Quota, err = bench.ParseSize(f.quota, math.MaxInt); err != nil {
		return usagef("--quota: %w", err)
	}
	if f.Quota < leastQuota {
		return usagef("--quota %q is less than one queue needs: give at least %dMiB", f.quota, leastQuota>>20)
	}
	if f.Metrics != "" {
		_, port, err := net.SplitHostPort(f.Metrics)
		if _, portErr := net.LookupPort("tcp", port); err != nil || portErr != nil || port == "" {
			return usagef("--metrics %q: give HOST:PORT, such as localhost:9640, or :PORT for every address", f.Metrics)
		}
	}
	return nil
}

func up(cmd *cobra.Command, f *upFlags) error {
	out := cmd.OutOrStdout()
	device, err := agent.FindDevice(f.Interface)
	if err != nil {
		return err
	}
	if why := unused(device); why != "" {
		return fmt.Errorf("an agent would only slow the other traffic of %s, since %s: %s", device.Name, why, unusedRemedy)
	}
	s, err := agent.Query(device.Index)
	if err != nil && !errors.Is(err, agent.ErrNoAgent) {
		return err
	}
	if err != nil || s.Embedded {
		if f.foreground {
			return runAgent(cmd.Context(), f.Config, out, cmd.ErrOrStderr())
		}
		startErr := startDaemon(cmd.Context(), f.Config)
		s, err = agent.Query(device.Index)
		if startErr == nil && err == nil {
			printUp(out, s, "is up")
			fmt.Fprintf(out, "  log      %s\n", logPlace())
			return nil
		}
		// Unless another "xfab up" was quicker, it has failed.
		if err != nil || s.Embedded {
			return cmp.Or(startErr, err)
		}
	}

	if err := s.Mismatch(); err != nil {
		return err
	}
	if differs := f.differences(cmd, s); differs != "" || f.foreground {
		return fmt.Errorf("%s is up already%s, by process %d: run 'xfab down %s' first", s.Interface, differs, s.PID, s.Interface)
	}
	printUp(out, s, "is up already")
	return nil
}

// differences names the flags given that a running agent does not match.
func (f *upFlags) differences(cmd *cobra.Command, s agent.Status) string {
	wantGroup, err := agent.LookupGroup(f.Group)
	haveGroup, _ := agent.LookupGroup(s.Group) // it may have been removed since
	var names []string
	for _, flag := range []struct {
		name string
		same bool
	}{
		{"mode", f.Mode == agent.Auto || f.Mode == s.Mode},
		{"group", err == nil && wantGroup == haveGroup},
		{"quota", f.Quota == s.Quota},
		{"metrics", f.Metrics == s.Metrics},
	} {
		if cmd.Flags().Changed(flag.name) && !flag.same {
			names = append(names, "--"+flag.name)
		}
	}
	if len(names) == 0 {
		return ""
	}
	return " with another " + strings.Join(names, " and ")
}

// runAgent is the agent's process.
func runAgent(ctx context.Context, cfg agent.Config, out, log io.Writer) error {
	var metrics net.Listener
	if cfg.Metrics != "" {
		var err error
		if metrics, err = net.Listen("tcp", cfg.Metrics); err != nil {
			return fmt.Errorf("--metrics: %w: choose a free port at an address of this host", err)
		}
		defer metrics.Close()
		if strings.HasSuffix(cfg.Metrics, ":0") {
			cfg.Metrics = metrics.Addr().String()
		}
	}
	cfg.Logger = agentLogger(log, cfg.Interface)
	a, err := agent.Start(cfg)
	if err != nil {
		return err
	}
	defer a.Close()
	if metrics != nil {
		go serveMetrics(metrics, a)
	}
	printUp(out, a.Status(), "is up")
	if err := announceReady(); err != nil {
		return err
	}
	var why any
	select {
	case <-ctx.Done():
		why = context.Cause(ctx)
	case <-a.Done():
		if why, err = "xfab down", a.Err(); err != nil {
			why = err
		}
	}
	if inBackground() {
		cfg.Logger.Warn("the agent has ended", "why", why)
	}
	return err
}

func printUp(out io.Writer, s agent.Status, state string) {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s: %s mode, %s, agent %d\n", bold.paint(out, oneLine(s.Interface)), state, s.Mode, plural(s.Queues, "queue"), s.PID)
	fmt.Fprintf(&b, "  why      %s\n  cost     %s\n  serves   %s\n", oneLine(s.Why), s.Cost, served(s))
	if s.Metrics != "" {
		fmt.Fprintf(&b, "  metrics  http://%s/metrics\n", oneLine(s.Metrics))
	}
	if d, err := agent.FindDevice(s.Interface); err == nil {
		if note := caveat(d); note != "" {
			fmt.Fprintf(&b, "  note     %s\n", oneLine(note))
		}
	}
	if s.CopyWhy != "" {
		fmt.Fprintf(&b, "  copying  %s\n", oneLine(string(s.CopyWhy)))
	}
	if short := memlockShortage(s.Memlock, s.QueueBytes, s.Queues); short != "" {
		fmt.Fprintf(&b, "  warning  %s: %s\n", short, memlockRemedy)
	}
	fmt.Fprint(out, b.String())
}

const memlockRemedy = "raise the agent's limit (ulimit -l) or grant it CAP_IPC_LOCK"

// memlockShortage says how many queues an agent's limit leaves it, unless that is all of them.
func memlockShortage(limit, queueBytes, queues int) string {
	if limit == 0 || limit >= queues*queueBytes {
		return ""
	}
	return fmt.Sprintf("a memlock limit of %d KiB covers %d of %s", limit>>10, limit/queueBytes, plural(queues, "queue"))
}

func served(s agent.Status) string {
	if s.Group == "" {
		return "root only"
	}
	return fmt.Sprintf("root, and the group %s with %d MiB a user", oneLine(s.Group), s.Quota>>20)
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
