package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/secretfile"
)

// Whether kernel TCP is measured too.
const (
	baselineOff  = "false"
	baselineOn   = "true"
	baselineOnly = "only"
)

// leastPeerTimeout is the least that fabric.Open takes.
const leastPeerTimeout = 10 * time.Millisecond

// side says which side of a benchmark a flag is for.
type side int

const (
	bothSides side = iota
	clientSide
	serverSide
)

type benchOptions struct {
	config     fabric.Config
	secretFile string
	memory     int

	base  bench.Spec
	tests []bench.Test
	ops   []bench.Op
	sizes []int

	local, json, histogram bool
	baseline, baselineHost string

	// given holds each use of a flag as "--name=value", to pass on under --local.
	given map[side][]string
}

func (o *benchOptions) declare(cmd *cobra.Command) {
	o.given, o.memory = map[side][]string{}, bench.DefaultMemory
	flags := cmd.Flags()
	flags.SortFlags = false
	add := func(s side, name, usage string, set func(string) error, choices ...string) *pflag.Flag {
		flags.Func(name, usage, func(text string) error {
			o.given[s] = append(o.given[s], "--"+name+"="+text)
			return set(strings.TrimSpace(text))
		})
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
		return flags.Lookup(name)
	}
	toggle := func(name, usage string, on *bool) {
		flags.BoolFunc(name, usage, func(text string) (err error) {
			o.given[clientSide] = append(o.given[clientSide], "--"+name+"="+text)
			if *on, err = strconv.ParseBool(text); err != nil {
				return errors.New("give it no value")
			}
			return nil
		})
	}

	flags.BoolVar(&o.local, "local", false, "run both sides here: in private namespaces as root, else through shared memory")
	add(clientSide, "op", "a `LIST` of send, write, read, atomic (fetch-add) and cas (default all but cas)",
		func(text string) error { return appendChoices(&o.ops, text, bench.Ops) }, names(bench.Ops)...)
	add(clientSide, "test", "a `LIST` of lat, rate and bw (default all)",
		func(text string) error { return appendChoices(&o.tests, text, bench.Tests) }, names(bench.Tests)...)
	add(clientSide, "size", "a `LIST` such as 64,4k,1MiB; 64..1M doubles (default 64, and 1MiB for bw)", func(text string) error {
		sizes, err := bench.ParseSizes(text)
		o.sizes = append(o.sizes, sizes...)
		return err
	})
	add(clientSide, "duration", "the `TIME` of each test (default 1s; with --local 500ms)", timeFrom(&o.base.Duration, 0))
	add(clientSide, "count", "end each test after `N` operations, not by time", func(text string) (err error) {
		o.base.Count, err = bench.ParseCount(text)
		return err
	})
	add(clientSide, "window", "keep `N` operations in flight in rate and bw (default 256, or 8MiB if less)", upTo(&o.base.Window, bench.MaxWindow))
	add(clientSide, "parallel", "use `N` goroutines at once, and for TCP N connections (default 1)", upTo(&o.base.Parallel, bench.MaxParallel))
	add(clientSide, "pieces", "cut each send, write and read into `N` scattered pieces", upTo(&o.base.Pieces, bench.MaxPieces))
	toggle("verify", "check every byte and every atomic's result, which lowers the rates", &o.base.Verify)
	add(clientSide, "baseline", "measure kernel TCP too, or with =only nothing else (on with --local)", func(text string) error {
		if on, err := strconv.ParseBool(text); err == nil {
			text = strconv.FormatBool(on)
		} else if text != baselineOnly {
			return errors.New("give it no value, or =only")
		}
		o.baseline = text
		return nil
	}).NoOptDefVal = baselineOn
	flags.Lookup("baseline").Value = switchValue{flags.Lookup("baseline").Value}
	add(clientSide, "baseline-host", "reach the server's TCP at `HOST`, by a link with no XDP program", func(text string) error {
		o.baselineHost = strings.Trim(text, "[]")
		return nil
	})
	toggle("histogram", "show how the latencies are distributed", &o.histogram)
	flags.BoolVar(&o.json, "json", false, "print one JSON object a result")

	add(serverSide, "listen", "serve at `ADDR`: host, host:port or port (default :7640)", func(text string) error {
		if _, err := strconv.Atoi(text); err == nil {
			text = ":" + text
		}
		if o.config.Listen = text; strings.Contains(text, "/") {
			return fmt.Errorf("%q has a '/'; give host, host:port or port", text)
		}
		return nil
	})
	add(serverSide, "memory", "the `SIZE` that all clients together may make the server allocate (default 1088MiB)", func(text string) (err error) {
		o.memory, err = bench.ParseSize(text, 1<<min(strconv.IntSize-2, 40))
		return err
	})

	add(bothSides, "backend", "the back end's `NAME`: auto, xdp, udp, shm, tcp, verbs, gni or ofi:PROVIDER (default auto)", func(text string) error {
		family, provider, found := strings.Cut(text, ":")
		o.config.Backend = strings.ToLower(family)
		if !slices.Contains([]string{"auto", "xdp", "udp", "shm", "tcp", "verbs", "gni", "ofi"}, o.config.Backend) {
			return fmt.Errorf("%q is not one of auto, xdp, udp, shm, tcp, verbs, gni or ofi:PROVIDER", text)
		}
		if found {
			o.config.Backend += ":" + provider
		}
		return nil
	}, fabric.Backends()...)
	add(bothSides, "device", "the interface or device's `NAME` (default: where the route leads)", func(text string) error {
		o.config.Device = text
		return nil
	})
	add(bothSides, "option", "a back end's own `KEY=VALUE`; may be repeated", o.addOption)
	flags.StringVar(&o.secretFile, "secret-file", "", "authenticate and encrypt with the secret in `FILE`; - is standard input")
	add(bothSides, "spin", "the `TIME` to poll before sleeping; 0 never polls (default 200us)", func(text string) error {
		spin, err := bench.ParseDuration(text, 0)
		o.config.Spin = cmp.Or(spin, -1)
		return err
	})
	add(bothSides, "peer-timeout", "the `TIME` of silence after which the other side is given up (default 5s)", timeFrom(&o.config.PeerTimeout, leastPeerTimeout))
}

// switchValue makes the help show a flag as one that takes no value.
type switchValue struct{ pflag.Value }

func (switchValue) Type() string { return "bool" }

func (o *benchOptions) addOption(text string) error {
	key, value, found := strings.Cut(text, "=")
	if key = strings.TrimSpace(key); !found || key == "" {
		return errors.New("write it as KEY=VALUE")
	}
	if _, twice := o.config.Options[key]; twice {
		return fmt.Errorf("%q is already set; give it once", key)
	}
	if o.config.Options == nil {
		o.config.Options = map[string]string{}
	}
	o.config.Options[key] = strings.TrimSpace(value)
	return nil
}

var rebuildWith = map[string]string{
	"verbs": "libibverbs-dev and librdmacm-dev, and run 'make TAGS=verbs'",
	"gni":   "libfabric-dev, and run 'make TAGS=ofi'",
	"ofi":   "libfabric-dev, and run 'make TAGS=ofi'",
}

// resolve checks the flags against each other, and fills in the defaults.
func (o *benchOptions) resolve(cmd *cobra.Command, args []string) (err error) {
	if err := o.checkUsage(cmd, args); err != nil {
		return err
	}
	if family, _, _ := strings.Cut(o.config.Backend, ":"); family != "" && !o.local && !slices.Contains(fabric.Backends(), family) {
		return fmt.Errorf("this xfab was built without the %s back end; install %s", family, rebuildWith[family])
	}
	if o.tests == nil {
		o.tests = bench.Tests
	}
	if o.ops == nil {
		o.ops = []bench.Op{bench.Send, bench.Write, bench.Read, bench.Atomic}
	}
	if o.local {
		o.base.Duration = cmp.Or(o.base.Duration, 500*time.Millisecond)
	}
	o.base.Duration = cmp.Or(o.base.Duration, time.Second)
	if o.local || o.baselineHost != "" {
		o.baseline = cmp.Or(o.baseline, baselineOn)
	}
	o.baseline = cmp.Or(o.baseline, baselineOff)
	if cmd.Flags().Changed("secret-file") {
		o.config.Secret, err = secretfile.Read(o.secretFile, cmd.InOrStdin())
	}
	return err
}

func (o *benchOptions) checkUsage(cmd *cobra.Command, args []string) error {
	changed := cmd.Flags().Changed
	firstFlag := func(s side) string {
		name, _, _ := strings.Cut(o.given[s][0], "=")
		return name
	}
	// A unit that follows a number is the second half of a value, not a host.
	for _, arg := range args {
		endsInDigit := func(flag string) bool { return strings.ContainsAny(flag[len(flag)-1:], "0123456789") }
		given := slices.Concat(slices.Collect(maps.Values(o.given))...)
		if bench.IsUnit(arg) && (len(args) > 1 || o.local || len(arg) > 1) && slices.ContainsFunc(given, endsInDigit) {
			return usagef("%q stands alone; join a number and its unit, as in 1MiB or 2s, or quote them", arg)
		}
	}
	switch {
	case len(args) > 1:
		return usagef("got %q; give one host, and lists without spaces, as in --op send,read", strings.Join(args, " "))
	case len(args) == 1 && o.local:
		return usagef("--local runs both sides on this machine, so leave out %q or --local", args[0])
	case len(args) == 1 && len(o.given[serverSide]) > 0:
		return usagef("%s is for the server, which is 'xfab bench' with no host", firstFlag(serverSide))
	case len(args) == 0 && !o.local && len(o.given[clientSide]) > 0:
		return usagef("%s is for the client; name the server's host, or add --local", firstFlag(clientSide))
	case changed("count") && changed("duration"):
		return usagef("give --count or --duration, not both")
	case o.histogram && o.tests != nil && !slices.Contains(o.tests, bench.Latency):
		return usagef("--histogram shows latencies, so add lat to --test")
	}
	for _, name := range []string{"listen", "device", "baseline-host"} {
		if o.local && changed(name) {
			return usagef("--local makes its own network, so leave out --%s", name)
		}
	}
	return nil
}

// plan lists the tests in the order in which they run: each on the fabric, and then on TCP.
func (o *benchOptions) plan() (rows [][]bench.Spec) {
	for _, spec := range bench.Plan(o.base, o.tests, o.ops, o.sizes) {
		tcp := spec
		tcp.TCP = true
		rows = append(rows, map[string][]bench.Spec{baselineOff: {spec}, baselineOn: {spec, tcp}, baselineOnly: {tcp}}[o.baseline])
	}
	return rows
}

var synonyms = map[string]string{
	"latency": "lat", "bandwidth": "bw", "put": "write", "get": "read",
	"fetch-add": "atomic", "fetchadd": "atomic", "fadd": "atomic", "compare-swap": "cas", "cswap": "cas",
}

func appendChoices[T ~string](list *[]T, text string, choices []T) error {
	for word := range strings.SplitSeq(strings.ToLower(text), ",") {
		word = strings.TrimSpace(word)
		switch choice := T(cmp.Or(synonyms[word], word)); {
		case word == "all":
			*list = append(*list, choices...)
		case slices.Contains(choices, choice):
			*list = append(*list, choice)
		default:
			return fmt.Errorf("%q is not one of %s", word, strings.Join(names(choices), ", "))
		}
	}
	return nil
}

func names[T ~string](choices []T) (words []string) {
	for _, c := range choices {
		words = append(words, string(c))
	}
	return words
}

func upTo(n *int, limit int) func(string) error {
	return func(text string) (err error) {
		if *n, err = strconv.Atoi(text); err != nil || *n < 1 || *n > limit {
			return fmt.Errorf("use a whole number from 1 to %d", limit)
		}
		return nil
	}
}
