package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/host/agent"
)

func init() { commands = append(commands, newUpCommand) }

// leastQuota is what one queue locks at an MTU of 1500. mostQuota is more than any host has.
const leastQuota, mostQuota = 6 << 20, 1 << min(strconv.IntSize-2, 50)

type upFlags struct {
	agent.Config
	quota      string
	foreground bool
}

func newUpCommand() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "up [IFACE...]",
		Short: "Give programs a fast path on interfaces",
		Long: `Attaches xfab's XDP program to each IFACE and leaves an agent running, from which
programs get AF_XDP sockets, or else a ring to receive by. Where XDP cannot run, a tc
program feeds the rings. Running programs move over without loss. All other traffic
passes as before, and xfab's own still obeys the firewall, routes and IPsec.

Root is always served. Members of --group need no privilege, and get rings. Members
of --xdp-group also get AF_XDP, and with it the power to send any frame on IFACE.

Without IFACE it lists the interfaces and changes nothing. Repeating it is harmless.`,
		Example: `  xfab up                              list the interfaces
  sudo xfab up eth0                    for root's programs
  sudo xfab up eth0 --group xfab       and those of the group xfab
  sudo xfab up bond0 br0 --mode tc     rings only, which costs other traffic least
  sudo xfab up eth0 --foreground --metrics localhost:9640`,
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: completeInterface,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(); err != nil {
				return err
			}
			if len(args) == 0 {
				return listInterfaces(cmd.OutOrStdout())
			}
			return up(cmd, &f, args)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Mode, "mode", agent.Auto, "attach XDP in the driver (native) or above it (generic), attach by tc (tc), or choose (auto)")
	flags.StringVar(&f.Group, "group", "", "give rings to the members of this `GROUP`, a name or a number")
	flags.StringVar(&f.XDPGroup, "xdp-group", "", "give AF_XDP too, which can send any frame, to the members of this `GROUP`")
	flags.StringVar(&f.quota, "quota", "256MiB", "`SIZE` of the memory that one member's sockets and rings may lock")
	flags.StringVar(&f.Metrics, "metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics")
	flags.BoolVar(&f.foreground, "foreground", false, "be the agent, logging to standard error, until interrupted")
	_ = cmd.RegisterFlagCompletionFunc("mode", cobra.FixedCompletions(agent.Modes, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	for _, name := range []string{"group", "xdp-group", "quota", "metrics"} {
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.NoFileCompletions)
	}
	return cmd
}

func (f *upFlags) check() (err error) {
	if f.Mode = strings.ToLower(f.Mode); !slices.Contains(agent.Modes, f.Mode) {
		return usagef("--mode %q: use auto, native, generic or tc", f.Mode)
	}
	if f.Quota, err = bench.ParseSizeWithin(f.quota, leastQuota, mostQuota); err != nil {
		return usagef("--quota: %w", err)
	}
	if f.Metrics != "" {
		return checkMetricsAddr("metrics", f.Metrics)
	}
	return nil
}

// up starts one process for those of the interfaces that have no agent. It starts all of them or none.
func up(cmd *cobra.Command, f *upFlags, names []string) error {
	out := cmd.OutOrStdout()
	running, fresh, err := f.survey(cmd, names)
	if err != nil {
		return err
	}
	if f.foreground {
		return runAgents(cmd.Context(), f.Config, fresh, out, cmd.ErrOrStderr())
	}
	var startErr error
	if len(fresh) > 0 {
		startErr = startDaemon(cmd.Context(), f.Config, fresh)
		// Unless another "xfab up" was quicker, a failure leaves some without an agent.
		var missing []string
		if running, missing, err = f.survey(cmd, names); err != nil {
			return err
		}
		if len(missing) > 0 {
			return cmp.Or(startErr, fmt.Errorf("the agent of %s ended at once: run it with --foreground to see why", missing[0]))
		}
	}
	for _, s := range running {
		if startErr != nil || !slices.Contains(fresh, s.Interface) {
			printUp(out, s, "is up already")
			continue
		}
		printUp(out, s, "is up")
		fmt.Fprintf(out, "  log      %s\n", logPlace())
	}
	return nil
}

// survey sorts the interfaces into those that are up as the flags ask, and those that need an agent.
func (f *upFlags) survey(cmd *cobra.Command, names []string) (running []agent.Status, fresh []string, err error) {
	seen := map[int]bool{}
	for _, name := range names {
		device, err := agent.FindDevice(name)
		if err != nil {
			return nil, nil, err
		}
		if why, remedy := unused(device); why != "" {
			return nil, nil, fmt.Errorf("an agent would only slow the traffic of %s, since %s: %s", device.Name, why, remedy)
		}
		s, err := agent.Query(device.Index)
		switch differs := f.differences(cmd, s); {
		case seen[device.Index]:
		case errors.Is(err, agent.ErrNoAgent) || s.Embedded:
			fresh = append(fresh, device.Name)
		case err != nil || s.Mismatch() != nil:
			return nil, nil, cmp.Or(err, s.Mismatch())
		case differs != "" || f.foreground:
			return nil, nil, fmt.Errorf("%s is up already%s, by process %d: run 'xfab down %s' first", s.Interface, differs, s.PID, s.Interface)
		default:
			running = append(running, s)
		}
		seen[device.Index] = true
	}
	return running, fresh, nil
}

// differences names the flags given that a running agent does not match.
func (f *upFlags) differences(cmd *cobra.Command, s agent.Status) string {
	sameGroup := func(want, have string) bool {
		wantID, err := agent.LookupGroup(want)
		haveID, _ := agent.LookupGroup(have) // it may have been removed since
		return err == nil && wantID == haveID
	}
	var names []string
	for _, flag := range []struct {
		name string
		same bool
	}{
		{"mode", f.Mode == agent.Auto || f.Mode == s.Mode},
		{"group", sameGroup(f.Group, s.Group)},
		{"xdp-group", sameGroup(f.XDPGroup, s.XDPGroup)},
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

// runAgents is the agents' process. It ends with the last of them.
func runAgents(ctx context.Context, cfg agent.Config, names []string, out, log io.Writer) error {
	var metrics net.Listener
	if cfg.Metrics != "" {
		var err error
		if metrics, err = listenForMetrics("metrics", cfg.Metrics); err != nil {
			return err
		}
		defer metrics.Close()
		if strings.HasSuffix(cfg.Metrics, ":0") {
			cfg.Metrics = metrics.Addr().String()
		}
	}
	var agents []*agent.Agent
	defer func() {
		for _, a := range agents {
			a.Close()
		}
	}()
	logger := agentLogger(log)
	for _, cfg.Interface = range names {
		log := logger.With("interface", cfg.Interface)
		cfg.Logger, cfg.BeforeFilter = log, func(ifindex int) { startSweeper(ifindex, log) }
		a, err := agent.Start(cfg)
		if err != nil {
			return err
		}
		agents = append(agents, a)
	}
	if metrics != nil {
		go func() { _ = serveMetrics(metrics, func() []agent.Status { return statusOfRunning(agents) }) }() // until it is closed
	}
	for _, a := range agents {
		printUp(out, a.Status(), "is up")
	}
	if err := announceReady(); err != nil {
		return err
	}
	errs := make([]error, len(agents))
	var ending sync.WaitGroup
	for i, a := range agents {
		ending.Go(func() {
			why := errors.New("xfab down")
			select {
			case <-ctx.Done():
				why = context.Cause(ctx)
			case <-a.Done():
				errs[i] = a.Err()
			}
			if inBackground() {
				logger.Warn("the agent has ended", "interface", names[i], "why", cmp.Or(errs[i], why))
			}
		})
	}
	ending.Wait()
	return errors.Join(errs...)
}

func printUp(out io.Writer, s agent.Status, state string) {
	var b strings.Builder
	offers := plural(s.Queues, "queue")
	if s.Mode == agent.TC {
		offers = "rings only"
	}
	fmt.Fprintf(&b, "%s %s: %s mode, %s, agent %d\n", bold.paint(out, oneLine(s.Interface)), state, s.Mode, offers, s.PID)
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
	var groups []string
	if s.Group != "" {
		groups = append(groups, "the group "+oneLine(s.Group)+" by rings")
	}
	if s.XDPGroup != "" {
		how := " by AF_XDP too"
		if s.Mode == agent.TC {
			how = " by rings"
		}
		groups = append(groups, "the group "+oneLine(s.XDPGroup)+how)
	}
	if len(groups) == 0 {
		return "root only"
	}
	return fmt.Sprintf("root, and %s, with %d MiB a user", strings.Join(groups, " and "), s.Quota>>20)
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
