//go:build linux

package main

// The rows on a busy host, where other processes want every core.

import (
	"fmt"

	"github.com/xfab-io/xfab/bench"
)

var busyLoops = []int{2, 8}

// besideLoops runs r unpinned on two cores, which so many busy loops share with it.
func besideLoops(loops int, r row) row {
	run := r.run
	r.name, r.headline = fmt.Sprintf("%s-%d", r.name, loops), mean
	r.run = func(m *trial) (bench.Result, error) {
		if m.bothCores = true; !m.smoke() {
			m.duration *= 5 // for enough turns of the scheduler
		}
		for range loops {
			if _, err := m.start(m.server, nil, "sh", "-c", "while :; do :; done"); err != nil {
				return bench.Result{}, err
			}
		}
		return run(m)
	}
	return r
}

func busyRows() (rows []row) {
	for _, loops := range busyLoops {
		for _, r := range []row{
			onTCP("busy/go-tcp", pingPong),
			xfab("busy/auto", "auto", pingPong),
			xfab("busy/udp", "udp", pingPong),
			xfab("busy/shm", "auto", pingPong, onOneHost),
			bare("busy/tcp-loop", "tcp-loop", callers(1)),
			onRPC("busy/rpc", "auto", callers(1)),
		} {
			rows = append(rows, besideLoops(loops, r))
		}
	}
	return rows
}

func busyTargets() (targets []target) {
	for _, loops := range busyLoops {
		for _, path := range []string{"auto", "udp", "shm", "rpc"} {
			name, ours, tcp := fmt.Sprintf("busy-%d/%s", loops, path), fmt.Sprintf("busy/%s-%d", path, loops), fmt.Sprint("busy/go-tcp-", loops)
			if path == "rpc" {
				tcp = fmt.Sprint("busy/tcp-loop-", loops)
			}
			targets = append(targets,
				target{name, fmt.Sprintf("64 B mean latency on %s beside %d busy loops ÷ Go TCP's", path, loops), mean.of(ours), mean.of(tcp), atMost(1.2)},
				target{name + "-p99", "the same, p99 ÷ p99", p99.of(ours), p99.of(tcp), atMost(2)},
			)
		}
	}
	return targets
}
