package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
)

func init() { commands = append(commands, newBenchCommand) }

func newBenchCommand() *cobra.Command {
	o := &benchOptions{}
	cmd := &cobra.Command{
		Use:   "bench [HOST[:PORT]]",
		Short: "Measure latency, message rate and bandwidth",
		Long: `With no host, serve benchmarks until stopped. With a host, run them against it.
With --local, run both sides on this machine, beside kernel TCP.

The latency of a send is half a round trip; that of the other operations is the
whole time to completion. Rates count what the receiver got.`,
		Example: `  sudo xfab bench --local                     measure this machine
  xfab bench                                  serve, and on another host:
  xfab bench HOST --baseline                  everything, beside kernel TCP
  xfab bench HOST --op send --test lat --histogram
  xfab bench HOST --op write --test bw --size 4k..4M --json
  xfab bench HOST --test bw --size 64M --pieces 2048
  xfab bench HOST --verify --size 1,64,1MiB   check every byte`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := o.resolve(cmd, args); err != nil {
				return err
			}
			switch {
			case o.local:
				return benchLocal(cmd, o)
			case len(args) == 0:
				return benchServe(cmd, o)
			}
			return benchRun(cmd, o, args[0])
		},
	}
	o.declare(cmd)
	return cmd
}

// A childError is how another xfab process failed. The command passes both on as they are.
type childError struct {
	message string
	status  int
}

func (e childError) Error() string { return e.message }

// listening is the line with which a server with --json says that it is ready.
type listening struct {
	Listen string `json:"listen"`
}

func benchServe(cmd *cobra.Command, o *benchOptions) error {
	cfg := o.config
	if cfg.Listen == "" {
		cfg.Listen = ":" + strconv.Itoa(fabric.DefaultPort)
	}
	server, err := bench.Listen(cfg)
	if err != nil {
		return blameFlags(err)
	}
	var mu sync.Mutex
	server.Memory = o.memory
	server.Log = func(line string) {
		mu.Lock()
		defer mu.Unlock()
		fmt.Fprintln(cmd.ErrOrStderr(), oneLine(line))
	}
	if o.json {
		_ = json.NewEncoder(cmd.OutOrStdout()).Encode(listening{server.Addr()}) // it can serve unheard
	} else {
		fmt.Fprintf(cmd.OutOrStdout(), "listening at %s until stopped; on the other host run: xfab bench %[1]s\n", server.Addr())
	}
	return server.Serve(cmd.Context())
}

func benchRun(cmd *cobra.Command, o *benchOptions, addr string) error {
	ctx := cmd.Context()
	ep, err := fabric.Open(o.config)
	if err != nil {
		return blameFlags(err)
	}
	defer ep.Close()
	client, err := bench.Dial(ctx, ep, addr)
	if err != nil {
		return blameFlags(err)
	}
	if client.Path().Send == "tcp" && o.config.Backend != "tcp" {
		fmt.Fprintf(cmd.ErrOrStderr(), "UDP did not get through, so every operation goes over TCP; 'xfab doctor %s' says more.\n", oneLine(addr))
	}
	if o.baselineHost != "" {
		client.TCPHost = o.baselineHost
	}
	return newBenchReport(cmd, o).run(ctx, client.Run)
}

// blameFlags makes a usage error of the library's error about a value, and
// names the flag that mends a refusal.
func blameFlags(err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		return err
	case errors.Is(err, fabric.ErrInvalid):
		return usageError{err}
	case errors.Is(err, fabric.ErrRefused):
		return fmt.Errorf("%w ('xfab bench' with no host is the server)", err)
	case errors.Is(err, fabric.ErrAuth):
		return fmt.Errorf("%w (see --secret-file and --option)", err)
	}
	return err
}
