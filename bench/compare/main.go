//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/bench"
)

type options struct {
	only, rows *regexp.Regexp
	rounds     int
	duration   time.Duration
	out, docs  string
	// bin holds this revision's binaries, and base those of the one to compare with, if any.
	bin, base       string
	profile, strict bool
}

var errUsage = errors.New("see -help")

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	var err error
	if text := os.Getenv(taskVariable); text != "" {
		err = work(ctx, text)
	} else {
		err = run(ctx)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		if errors.Is(err, errUsage) {
			os.Exit(2)
		}
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	o := options{duration: 200 * time.Millisecond, only: regexp.MustCompile("")}
	flag.Func("only", "measure only the targets whose names match this `regexp`", func(text string) (err error) {
		o.only, err = regexp.Compile(text)
		return err
	})
	flag.Func("rows", "measure only the rows whose names match this `regexp`, and judge no target", func(text string) (err error) {
		o.rows, err = regexp.Compile(text)
		return err
	})
	flag.IntVar(&o.rounds, "rounds", 5, "how often to measure each row")
	flag.Func("duration", "the `time` of one measurement (default 200ms)", func(text string) (err error) {
		o.duration, err = bench.ParseDuration(text, time.Second)
		return err
	})
	flag.BoolVar(&o.profile, "profile", false, "write CPU profiles of both sides, which slows them")
	flag.BoolVar(&o.strict, "strict", false, "fail unless every target is met")
	flag.StringVar(&o.out, "out", "out/compare", "the `folder` for the table, JSON, plot and profiles")
	flag.StringVar(&o.bin, "bin", "bin", "the `folder` with xfab, this program and the project's other binaries")
	flag.StringVar(&o.base, "base", "", "also run xfab's rows on the binaries in this `folder`, and compare")
	flag.StringVar(&o.docs, "docs", "", "measure nothing: put the last full run's figures into this Markdown `page`")
	list := flag.Bool("list", false, "measure nothing: list the targets and their rows")
	flag.Parse()

	groups := selectGroups(o.only)
	if o.rows != nil {
		groups, o.only = selectRows(o.rows), o.rows
	}
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected %q; %w", flag.Arg(0), errUsage)
	case o.rounds < 1 || o.duration < time.Millisecond:
		return fmt.Errorf("use at least one round and 1ms; %w", errUsage)
	case len(groups) == 0:
		return fmt.Errorf("nothing matches %q, as -list shows; %w", o.only, errUsage)
	case o.docs != "":
		return publish(o.out, o.docs)
	case *list:
		listGroups(os.Stdout, groups)
		return nil
	}
	return compare(ctx, o, groups)
}

func compare(ctx context.Context, o options, groups []*group) error {
	start := time.Now()
	if o.base != "" {
		if err := markBaseRows(ctx, o.base, groups); err != nil {
			return err
		}
	}
	b, err := newTestbed(ctx, o)
	if err != nil {
		return err
	}
	defer b.close()
	failures := runGroups(ctx, b, groups)
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	r := summarize(groups, failures)
	r.Setting = describeSetting(ctx, o, start)
	r.Setting.Load = spreadOf(b.loads)
	fmt.Print(r.text())
	if err := r.save(o.out); err != nil {
		return err
	}
	fmt.Printf("\n%s%s; written to %s in %.0f s\n", r.Setting.warning(), r.tally(), o.out, time.Since(start).Seconds())
	if o.profile {
		fmt.Printf("profiles are named for their row and side: go tool pprof -top %s/profiles/lat-xdp.client.*\n", o.out)
	}
	for _, err := range failures {
		if o.strict || !errors.As(err, new(missingError)) {
			return errors.New("not every row was measured")
		}
	}
	if o.strict && r.count(missed) > 0 {
		return errors.New("not every target was met")
	}
	return nil
}
