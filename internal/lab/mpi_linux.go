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
// started on the first. Ranks are not bound to cores, since the hosts share them.
func (nw *Network) MPIRun(dir string, ranksPerHost int, args ...string) (*exec.Cmd, error) {
	shell, hosts, ranks, err := nw.mpiJob(dir, ranksPerHost)
	return exec.Command("mpirun", append([]string{
		"--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", shell, "--mca", "orte_tmpdir_base", dir,
		"--host", hosts, "-n", ranks,
	}, args...)...), err
}

// MPICHRun is MPIRun for the MPICH that is installed under prefix.
func (nw *Network) MPICHRun(prefix, dir string, ranksPerHost int, args ...string) (*exec.Cmd, error) {
	shell, hosts, ranks, err := nw.mpiJob(dir, ranksPerHost)
	return exec.Command(filepath.Join(prefix, "bin/mpiexec"), append([]string{
		"-launcher", "rsh", "-launcher-exec", shell, "-localhost", nw.Hosts[0].IPv4.String(), "-hosts", hosts, "-n", ranks,
	}, args...)...), err
}

// mpiJob returns a launcher's arguments. Its shell is a script, written in dir, that stands in for ssh.
func (nw *Network) mpiJob(dir string, ranksPerHost int) (shell, hosts, ranks string, err error) {
	var list []string
	script := "#!/bin/sh\ncase $1 in\n"
	for _, h := range nw.Hosts {
		list = append(list, fmt.Sprintf("%v:%d", h.IPv4, ranksPerHost))
		script += fmt.Sprintf("%v) net=/proc/%d/fd/%d name=lab-%d ;;\n", h.IPv4, os.Getpid(), h.file.Fd(), len(list))
	}
	// Open MPI tells hosts apart by name.
	script += "esac\nshift\n" + `exec nsenter --net="$net" unshare --uts sh -c "hostname $name; $*"` + "\n"
	shell = filepath.Join(dir, "enter-host")
	return shell, strings.Join(list, ","), strconv.Itoa(ranksPerHost * len(list)), os.WriteFile(shell, []byte(script), 0o700)
}
