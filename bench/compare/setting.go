//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// setting is where, when and how a run was made.
type setting struct {
	Date     string   `json:"date"`
	CPU      string   `json:"cpu"`
	Cores    int      `json:"cores"`
	Virtual  bool     `json:"virtual"`
	Software []string `json:"software"`
	Rounds   int      `json:"rounds"`
	Duration string   `json:"duration"`
	// Load is the share of the cores, in percent, that other work took just before each round.
	Load     spread `json:"load_percent"`
	Only     string `json:"only,omitzero"`
	Smoke    bool   `json:"smoke,omitzero"`
	Profiled bool   `json:"profiled,omitzero"`
}

var (
	cpuModel    = regexp.MustCompile(`(?m)^model name\s*: (.*)$`)
	firstNumber = regexp.MustCompile(`[0-9]+(\.[0-9]+)+`)
)

func describeSetting(ctx context.Context, o options, start time.Time) setting {
	s := setting{
		Date: start.UTC().Format(time.DateOnly), CPU: runtime.GOARCH, Cores: runtime.NumCPU(),
		Rounds: o.rounds, Duration: o.duration.String(), Only: o.only.String(), Profiled: o.profile, Smoke: o.smoke(),
	}
	cpus, _ := os.ReadFile("/proc/cpuinfo") // without it the architecture must do
	if m := cpuModel.FindSubmatch(cpus); m != nil {
		s.CPU = string(m[1])
	}
	s.Virtual = strings.Contains(string(cpus), " hypervisor")
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		s.Software = append(s.Software, "Linux "+firstNumber.FindString(unix.ByteSliceToString(system.Release[:])))
	}
	s.Software = append(s.Software, "Go "+strings.TrimPrefix(runtime.Version(), "go"))
	for _, peer := range [][]string{{"libfabric", "fi_info", "--version"}, {"UCX", "ucx_info", "-v"}, {"iperf", "iperf3", "--version"}} {
		if out, err := exec.CommandContext(ctx, peer[1], peer[2]).Output(); err == nil {
			s.Software = append(s.Software, peer[0]+" "+string(firstNumber.Find(out)))
		}
	}
	return s
}

func (s setting) String() string {
	machine := "machine"
	if s.Virtual {
		machine = "virtual machine"
	}
	return s.warning() + fmt.Sprintf("Measured on %s, in %d rounds of %s a row, on a %s with %d cores of %s.\n%s.",
		s.Date, s.Rounds, s.Duration, machine, s.Cores, s.CPU, strings.Join(s.Software, ", "))
}

// warning is empty unless the run was brief, or the machine busy with something else.
func (s setting) warning() string {
	const tolerated = 20
	if s.Smoke {
		return "So brief a run has a fiftieth of the peers and delays, and only shows that the rows work.\n"
	}
	if s.Load.Median <= tolerated {
		return ""
	}
	return fmt.Sprintf("Other work took %.0f%% of the cores, so these figures say little.\n", s.Load.Median)
}

// otherLoad pauses, and returns the percentage of the cores' time that was not idle meanwhile.
func otherLoad() float64 {
	ticks := func() (idle, all float64) {
		stat, _ := os.ReadFile("/proc/stat") // without it there is no load to report
		first, _, _ := strings.Cut(string(stat), "\n")
		for i, field := range strings.Fields(first) {
			const idleField, waitField, stealField = 4, 5, 8
			n, _ := strconv.ParseFloat(field, 64) // the line's name counts as 0
			if i == idleField || i == waitField {
				idle += n
			}
			if i <= stealField {
				all += n
			}
		}
		return idle, all
	}
	idleBefore, allBefore := ticks()
	time.Sleep(150 * time.Millisecond)
	idle, all := ticks()
	return 100 * ((all - allBefore) - (idle - idleBefore)) / max(all-allBefore, 1)
}
