// Package guest holds the tests that need a real driver or an RDMA device. They
// run in the first of the two QEMU guests that the script "run" boots, and drive
// the command as a user would. See docs/vms.md.
package guest
