// Package test runs C programs on bin/libxfab-fi.so, between namespaces: its own,
// and Debian's fi_pingpong and Open MPI. "make test-provider" builds and runs it.
//
// It needs root, libopenmpi-dev, nftables and ethtool. "make test-provider-libfabric2" runs the
// C tests and fi_pingpong with libfabric 2.x, which micromamba installs from conda-forge.
package test
