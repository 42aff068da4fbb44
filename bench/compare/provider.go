//go:build linux

package main

// The rows of C programs that reach xfab through its libfabric provider.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

const providerLibrary = "libxfab-fi.so"

// onProvider makes a row find the provider, and gives it AF_XDP.
func onProvider(r row) row {
	r.binary, r.ours, r.attach = providerLibrary, true, true
	return r
}

func withoutAgent(r row) row {
	r.attach = false
	return r
}

// providerPath is the variable that shows libfabric the provider, to the rows that use it.
func (m *trial) providerPath() (env []string) {
	if m.row.binary != providerLibrary {
		return nil
	}
	dir, _ := filepath.Abs(m.built("")) // if it fails, libfabric reports the provider missing
	return []string{"FI_PROVIDER_PATH=" + dir}
}

func fiPingpongXfab(name, endpoint string, size int) row {
	return onProvider(fiPingpong(name, "xfab", endpoint, size))
}

func mpiXfab(name string) row {
	return onProvider(mpiPingpong(name, "xfab", "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include xfab -x FI_PROVIDER_PATH"))
}

func mpiTCP(name string) row { return mpiPingpong(name, "tcp", "--mca pml ob1 --mca btl tcp,self") }

func mpiSharedMemory(name string) row {
	return sharingMemory(mpiPingpong(name, "vader", "--mca pml ob1 --mca btl vader,self"))
}

// mpiPingpong runs mpi/pingpong.c, which reports the mean of half a round trip.
func mpiPingpong(name, path, transport string) row {
	const program = "bin/mpi-pingpong"
	r := row{name: name, headline: median, needs: map[string]string{"mpirun": "openmpi-bin", program: "libopenmpi-dev and make " + program}}
	r.run = func(m *trial) (bench.Result, error) {
		result := bench.Result{Op: bench.Send, Test: bench.Latency, Size: small, Backend: "openmpi", Path: path}
		dir, err := os.MkdirTemp("", "xfab-mpi-")
		if err != nil {
			return result, err
		}
		defer os.RemoveAll(dir)
		n := m.iterations(2, small)
		args := strings.Fields(fmt.Sprintln(transport, program, small, n, m.server.core, m.client.core))
		network := m.network
		if m.row.topology == oneHost {
			network = &lab.Network{Hosts: network.Hosts[:1]}
		}
		cmd, err := network.MPIRun(dir, 2/len(network.Hosts), args...)
		if err != nil {
			return result, err
		}
		job, err := m.start(m.server, m.providerPath(), cmd.Args...)
		if err != nil {
			return result, err
		}
		out, err := job.Output(m.ctx)
		if err != nil {
			return result, err
		}
		result.Mean, err = column(out, " ", "usec/xfer")
		result.SetRate(int64(n), microseconds(2*result.Mean*float64(n)))
		return result, err
	}
	return r
}
