// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// Steering: a packet goes to the socket of the queue that it arrived on, if
// that socket's owner has the packet's address and port.

#pragma once

#include "counters.h"
#include "packet.h"

#define MAX_QUEUES 256

// What a queue's owner has bound.
struct claim {
	struct address address;
	__u32 owner; // names its chunks of memory
	__be16 port;
	__u16 max_frame;
	__u8 families; // none while the queue is free
	__u8 any_address;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_QUEUES);
	__type(key, __u32);
	__type(value, struct claim);
} claims SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, MAX_QUEUES);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

static __always_inline bool covers(const struct claim *c, const struct packet *p)
{
	if (c->port != p->udp->dest || !(c->families & p->family))
		return false;
	return c->any_address || same_address(c->address, p->to);
}

static __always_inline const struct claim *find_claim(__u32 queue, const struct packet *p)
{
	const struct claim *claim = bpf_map_lookup_elem(&claims, &queue);

	return claim && covers(claim, p) ? claim : NULL;
}

static __always_inline int steer(__u32 queue, const struct claim *claim, const struct packet *p)
{
	// The socket would drop it, while the kernel's can take it.
	if (p->frame_len > claim->max_frame)
		return pass(TOO_LONG);
	if (bpf_redirect_map(&sockets, queue, XDP_PASS) != XDP_REDIRECT)
		return pass(UNCLAIMED);
	count(REDIRECTED);
	return XDP_REDIRECT;
}
