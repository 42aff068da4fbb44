// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The ring path: a packet is copied to the ring buffer of its port's owner, from
// any queue. ring_unsafe_linux.go reads it.

#pragma once

#include "counters.h"
#include "session.h"

#define MAX_RINGS 4096

struct port_key {
	struct address address; // zero for every address of the family
	__be16 port;
	__u16 family;
};

struct port_owner {
	__u64 overflows;
	__u32 owner, unused;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 2 * MAX_RINGS);
	__type(key, struct port_key);
	__type(value, struct port_owner);
} ports SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, MAX_RINGS);
	__type(key, __u32);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_RINGBUF);
		__uint(max_entries, 65536); // each has its own size
	});
} rings SEC(".maps");

// The verifier wants a constant size for each reservation, so records come in three.
#define SHORT_RECORD 248
#define PLAIN_RECORD 1528
#define JUMBO_RECORD 9208

struct record {
	__u16 length;
	__u8 frame[];
};

enum hook { XDP, TC };

static __always_inline long load_bytes(const enum hook hook, void *ctx, void *to, __u32 length)
{
	return hook == XDP ? bpf_xdp_load_bytes(ctx, 0, to, length) : bpf_skb_load_bytes(ctx, 0, to, length);
}

static __always_inline struct port_owner *find_port(const struct packet *p)
{
	struct port_key key = {.port = p->udp->dest, .family = p->family};
	struct port_owner *port = bpf_map_lookup_elem(&ports, &key);

	key.address = p->to;
	return port ?: bpf_map_lookup_elem(&ports, &key);
}

static __always_inline enum outcome put_record(const enum hook hook, void *ctx, void *ring, __u64 length, const __u64 size)
{
	struct record *r = bpf_ringbuf_reserve(ring, size, 0);

	if (!r)
		return RING_FULL;
	r->length = length;
	asm volatile("" : "+r"(length)); // keeps the bounds, each by itself, as the verifier of Linux 6.1 needs them
	if (length > size - sizeof(*r))
		length = 0;
	asm volatile("" : "+r"(length));
	if (length < ETH_HLEN || load_bytes(hook, ctx, r->frame, length)) {
		bpf_ringbuf_discard(r, 0);
		return FOREIGN;
	}
	bpf_ringbuf_submit(r, 0);
	return RING;
}

// to_ring leaves the packet to the kernel unless it returns RING. So what a full
// ring cannot take goes to the owner's socket.
static __always_inline enum outcome to_ring(const enum hook hook, void *ctx, const struct packet *p)
{
	struct port_owner *port = find_port(p);
	__u64 needed = sizeof(struct record) + p->frame_len;
	const struct session *s;
	enum outcome outcome;
	__u32 owner;
	void *ring;

	if (!port)
		return UNCLAIMED;
	owner = port->owner; // once, since the port may change hands
	if (!(s = find_session(owner, p->header->session)) || !leased(s, p))
		return UNLEASED;
	if (!addressed(s, p))
		return OTHER_HOST;
	if (!(ring = bpf_map_lookup_elem(&rings, &owner)))
		return UNCLAIMED;
	if (needed <= SHORT_RECORD)
		outcome = put_record(hook, ctx, ring, p->frame_len, SHORT_RECORD);
	else if (needed <= PLAIN_RECORD)
		outcome = put_record(hook, ctx, ring, p->frame_len, PLAIN_RECORD);
	else if (needed <= JUMBO_RECORD)
		outcome = put_record(hook, ctx, ring, p->frame_len, JUMBO_RECORD);
	else
		return TOO_LONG;
	if (outcome == RING_FULL)
		add(&port->overflows, 1);
	return outcome;
}
