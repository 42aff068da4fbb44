// Package netmon tells when the kernel's links, addresses or other network
// tables have changed.
//
// It never says what changed. The subscriber reads the tables afresh, so a
// notice that the kernel had no room for does no harm.
package netmon
