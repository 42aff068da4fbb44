// Package lab builds private networks out of anonymous network namespaces, for
// the local benchmark and for tests.
//
// A namespace is held only by descriptors of this process and by the processes
// started in it, which die with this one. So nothing is left behind, even after
// kill -9. Everything is done by netlink and system calls, and needs root and Linux.
package lab
