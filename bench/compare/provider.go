//go:build linux

package main

// The rows of C programs that reach xfab through its libfabric provider.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/xfab-io/xfab/bench"
)

// onProvider makes a row find the provider, and gives it AF_XDP.
func onProvider(build func(env string) row) row {
	bin, _ := filepath.Abs("bin") // if it fails, the provider is reported missing
	r := build("FI_PROVIDER_PATH=" + bin)
	r.attach = true
	run := r.run
	r.run = func(m *match) (bench.Result, error) {
		if _, err := os.Stat(filepath.Join(bin, "libxfab-fi.so")); err != nil {
			return bench.Result{}, missingError{"bin/libxfab-fi.so", "make provider"}
		}
		return run(m)
	}
	return r
}

func fiPingpongXfab(name, endpoint string) row {
	return onProvider(func(env string) row { return fiPingpong(name, "xfab", endpoint, small, env) })
}

func mpiXfab(name string) row {
	return onProvider(func(env string) row {
		return mpiPingpong(name, "xfab", "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include xfab", "-x", env)
	})
}

func mpiTCP(name string) row { return mpiPingpong(name, "tcp", "--mca pml ob1 --mca btl tcp,self") }

// mpiPingpong runs mpi/pingpong.c, which reports the mean of half a round trip.
func mpiPingpong(name, path, transport string, more ...string) row {
	const program = "bin/mpi-pingpong"
	r := row{name: name, needs: map[string]string{"mpirun": "openmpi-bin", program: "libopenmpi-dev and make " + program}}
	r.run = func(m *match) (bench.Result, error) {
		result := bench.Result{Op: bench.Send, Test: bench.Latency, Size: small, Backend: "openmpi", Path: path}
		dir, err := os.MkdirTemp("", "xfab-mpi-")
		if err != nil {
			return result, err
		}
		defer os.RemoveAll(dir)
		n := m.iterations(2, small)
		args := append(strings.Fields(transport), more...)
		args = append(args, strings.Fields(fmt.Sprint(program+" ", small, n, m.server.core, m.client.core))...)
		cmd, err := m.network.MPIRun(dir, 1, args...)
		if err != nil {
			return result, err
		}
		job, err := m.start(m.server, nil, cmd.Args...)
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
