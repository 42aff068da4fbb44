// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// Steering: a packet goes to the socket of the queue that it arrived on, if
// that socket's owner has the packet's address and port.

#pragma once

#include "counters.h"
#include "packet.h"

#define MAX_QUEUES 256
#define MAX_ADDRESSES 4096

// What a queue's owner has bound.
struct claim {
	struct address address;
	__u32 owner; // names its chunks of memory
	__be16 port;
	__u16 max_frame;
	__u8 families; // none while the queue is free
	__u8 any_address;
};

// The host's addresses, each with the MAC that frames for it carry.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_ADDRESSES);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct address);
	__type(value, struct mac);
} addresses SEC(".maps");

// Some of the same, by their last byte, since hashing is half of what steering costs.
// An entry that is being rewritten may send a frame to the kernel, or to a socket that drops it.
struct shortcut {
	struct address address;
	struct mac mac;
	__u16 unused;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 256);
	__type(key, __u32);
	__type(value, struct shortcut);
} shortcuts SEC(".maps");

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

// for_this_host is false for what the host would route or bridge.
static __always_inline bool for_this_host(const struct packet *p)
{
	struct address to = p->to;
	__u32 last = bpf_ntohl(to.word[3]) & 0xFF;
	const struct shortcut *s = bpf_map_lookup_elem(&shortcuts, &last);
	const struct mac *ours, *mac = (void *)p->eth->h_dest;

	// An empty entry has the address ::, which parse has turned away.
	ours = s && same_address(s->address, to) ? &s->mac : bpf_map_lookup_elem(&addresses, &to);
	return ours && ours->word[0] == mac->word[0] && ours->word[1] == mac->word[1] &&
	       ours->word[2] == mac->word[2];
}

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
