package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// MPIRun returns Open MPI's mpirun for ranksPerHost ranks on each host, to be
// started on the first. It reaches the others by a script, written in dir, that
// stands in for ssh. Ranks are not bound to cores, since the hosts share them.
func (nw *Network) MPIRun(dir string, ranksPerHost int, args ...string) (*exec.Cmd, error) {
	var hosts []string
	script := "#!/bin/sh\ncase $1 in\n"
	for _, h := range nw.Hosts {
		hosts = append(hosts, fmt.Sprintf("%v:%d", h.IPv4, ranksPerHost))
		script += fmt.Sprintf("%v) net=/proc/%d/fd/%d name=lab-%d ;;\n", h.IPv4, os.Getpid(), h.file.Fd(), len(hosts))
	}
	// Open MPI tells hosts apart by name.
	script += "esac\nshift\n" + `exec nsenter --net="$net" unshare --uts sh -c "hostname $name; $*"` + "\n"
	agent := filepath.Join(dir, "enter-host")
	if err := os.WriteFile(agent, []byte(script), 0o700); err != nil {
		return nil, err
	}
	return exec.Command("mpirun", append([]string{
		"--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent, "--mca", "orte_tmpdir_base", dir,
		"--host", strings.Join(hosts, ","), "-n", strconv.Itoa(ranksPerHost * len(hosts)),
	}, args...)...), nil
}
