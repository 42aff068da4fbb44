package main

import (
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
)

// A tc filter outlives the process that added it. So an agent that needs one has a
// second process, which removes the filter when the first has ended, even by a kill.

func init() { commands = append(commands, newSweepCommand) }

func newSweepCommand() *cobra.Command {
	return &cobra.Command{
		Use: "sweep IFINDEX", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			ifindex, err := strconv.Atoi(args[0])
			if err != nil {
				return usagef("%q is no interface's number", args[0])
			}
			_, _ = io.Copy(io.Discard, os.Stdin) // however it ends, the agent has
			return bpf.RemoveFilter(ifindex)     // if that was a newer agent's, it adds it again
		},
	}
}

func startSweeper(ifindex int, log *slog.Logger) {
	var pipe [2]int // whose writing end is closed only by this process's end
	err := unix.Pipe2(pipe[:], unix.O_CLOEXEC)
	if err == nil {
		input := os.NewFile(uintptr(pipe[0]), "pipe")
		defer input.Close()
		cmd := exec.Command("/proc/self/exe", "sweep", strconv.Itoa(ifindex))
		cmd.Args[0], cmd.Stdin, cmd.SysProcAttr = os.Args[0], input, &syscall.SysProcAttr{Setsid: true}
		err = cmd.Start()
	}
	if err != nil {
		log.Warn("if the agent is killed, its tc filter will stay, doing nothing, until 'xfab down'", "error", err)
	}
}
