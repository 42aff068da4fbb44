package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

// localBench runs the commands that a user of two hosts would, as children.
// They die with this process and the namespaces with them, however it ends.
type localBench struct {
	*benchOptions
	ctx context.Context
	// The namespaces are nil over loopback.
	server, client *lab.Namespace
	jobs           []*lab.Job
}

func benchLocal(cmd *cobra.Command, o *benchOptions) error {
	l := &localBench{benchOptions: o, ctx: cmd.Context()}
	backend := cmp.Or(o.config.Backend, "auto")
	if !slices.Contains([]string{"auto", "xdp", "udp", "shm", "tcp"}, backend) {
		return usagef("--local runs auto, xdp, udp, shm or tcp; for %q run 'xfab bench' and 'xfab bench HOST' with that --backend", backend)
	}
	say := func(text string) { fmt.Fprintln(cmd.ErrOrStderr(), oneLine(text)) }
	if backend == "shm" {
		say("Two processes on one host. Kernel TCP goes over loopback.")
		return l.measure(cmd, "127.0.0.1")
	}

	network, err := lab.NewPair(lab.LinkOptions{})
	switch {
	case err != nil && backend == "xdp":
		return fmt.Errorf("--backend xdp needs private namespaces: %w", err)
	case errors.Is(err, os.ErrPermission):
		say("Without root's privileges this measures two processes on one host. For AF_XDP run: sudo xfab bench --local")
		return l.measure(cmd, "127.0.0.1")
	case err != nil:
		say(fmt.Sprintf("This measures two processes on one host, for want of private namespaces: %v", err))
		return l.measure(cmd, "127.0.0.1")
	}
	defer network.Close()
	defer l.stop()
	l.server, l.client = network.Hosts[0].Namespace, network.Hosts[1].Namespace

	setting := "Two private namespaces, joined by a veth with no XDP program."
	tcp := "Kernel TCP uses the same veth."
	if backend != "udp" && backend != "tcp" && o.baseline != baselineOnly {
		switch err := l.attach(); {
		case err == nil:
			setting = "Two private namespaces, joined by a veth with the XDP program attached."
			tcp = "Kernel TCP uses the same veth; --baseline=only shows it with no program."
		case backend == "xdp" || l.ctx.Err() != nil:
			return err
		default:
			l.stop()
			say(fmt.Sprintf("This measures kernel UDP, for want of AF_XDP: %v", err))
		}
	}
	say(setting)
	if o.baseline == baselineOn {
		say(tcp)
	}
	say("A veth is not a wire.")
	return l.measure(cmd, network.Hosts[0].IPv4.String())
}

func (l *localBench) attach() error {
	for _, n := range []*lab.Namespace{l.server, l.client} {
		agent, err := l.start(n, "up", lab.Interface, "--foreground")
		if err == nil {
			_, err = l.line(agent) // it speaks once it is ready
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *localBench) measure(cmd *cobra.Command, host string) error {
	defer l.stop()
	common := append([]string{"bench", "--json"}, l.given[bothSides]...)
	if l.config.Secret != nil {
		common = append(common, "--secret-file=-")
	}
	listen := "--listen=" + host + ":0"
	if l.server != nil {
		listen = "--listen=:0"
	}
	server, err := l.start(l.server, slices.Concat(common, l.given[serverSide], []string{listen})...)
	if err != nil {
		return err
	}
	var ready listening
	if err := l.decode(server, &ready); err != nil {
		return err
	}
	port := ready.Listen[strings.LastIndex(ready.Listen, ":"):]

	clientFlags := []string{"--baseline=" + l.baseline, host + port}
	if l.base.Count == 0 {
		clientFlags = append(clientFlags, "--duration", l.base.Duration.String())
	}
	client, err := l.start(l.client, slices.Concat(common, l.given[clientSide], clientFlags)...)
	if err != nil {
		return err
	}
	if !l.json {
		fmt.Fprintln(cmd.ErrOrStderr())
	}
	// The client has the same flags, and so the same plan.
	return newBenchReport(cmd, l.benchOptions).run(l.ctx, func(context.Context, bench.Spec) (r bench.Result, err error) {
		err = l.decode(client, &r)
		return r, err
	})
}

func (l *localBench) start(n *lab.Namespace, args ...string) (*lab.Job, error) {
	cmd := exec.Command("/proc/self/exe", args...) // this very file, even if it has been replaced
	cmd.Args[0] = os.Args[0]
	cmd.Stdin = strings.NewReader(string(l.config.Secret))
	job, err := lab.StartJob(n, cmd, lab.StartOptions{})
	if err == nil {
		l.jobs = append(l.jobs, job)
	}
	return job, err
}

// line returns a child's next line, or the error with which it ended.
func (l *localBench) line(job *lab.Job) (string, error) {
	line, err := job.Line(l.ctx)
	var exit *exec.ExitError
	if !errors.As(err, &exit) || exit.ExitCode() < 0 {
		return line, err
	}
	return "", childError{strings.TrimPrefix(job.LastError(), "xfab: "), exit.ExitCode()}
}

func (l *localBench) decode(job *lab.Job, v any) error {
	line, err := l.line(job)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(line), v)
}

func (l *localBench) stop() {
	for _, job := range slices.Backward(l.jobs) {
		job.Kill()
	}
	l.jobs = nil
}
