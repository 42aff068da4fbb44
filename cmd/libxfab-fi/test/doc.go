// Package test runs C programs on bin/libxfab-fi.so, between namespaces: its own,
// and Debian's fi_pingpong and Open MPI. "make test-provider" builds and runs it.
package test
