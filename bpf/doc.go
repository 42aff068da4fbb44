// Package bpf loads xfab's XDP and tc programs and fills their tables.
//
// The XDP program redirects a packet to the AF_XDP socket of the queue that it
// arrived on if it is for the address and port that the queue's owner has claimed,
// and belongs to a session whose lease runs in that owner's session table.
// It answers a small read or atomic by itself, if that owner has shared the
// memory with it. Such a packet on another queue is copied to the ring of its port's
// owner, which is all that the tc program does. Everything else goes on to the kernel.
//
// The source is in c/. Its compiled form is committed, so building needs no
// clang; "make bpf" renews it.
//
// Programs get all this from "xfab up" or the back end "xdp", and need not import
// this package. Its API follows the XDP program, and may change in any release.
package bpf
