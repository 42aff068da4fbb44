// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The memory that an endpoint shares with the program. Its first chunk starts
// with the table of regions, which the package xdprma writes and explains.
// Whatever that holds, a packet reaches only the chunks of the port's owner.

#pragma once

#include "packet.h"

#define PAGE 4096
#define MAX_CHUNKS 4096 // of all owners together
#define REGIONS 2048

#define REGION_OPEN (1ULL << 63)

enum right { RIGHT_READ = 1, RIGHT_ATOMIC = 4 };

struct region {
	__u64 state; // REGION_OPEN, and how many runs of the program are inside
	__u64 token[2];
	__u64 start, length;
	__u32 id, rights, chunk;
	__u32 unused[3];
};

struct chunk_key {
	__u32 owner, index;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, MAX_CHUNKS);
	__type(key, struct chunk_key);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_ARRAY);
		__uint(max_entries, 1); // each has its own number
		__uint(map_flags, BPF_F_MMAPABLE | BPF_F_INNER_MAP);
		__uint(key_size, sizeof(__u32));
		__uint(value_size, PAGE);
	});
} chunks SEC(".maps");

static __always_inline void *find_chunk(__u32 owner, __u32 index)
{
	struct chunk_key key = {owner, index};

	return bpf_map_lookup_elem(&chunks, &key);
}

// locate returns the size bytes around offset. size is a power of two.
static __always_inline void *locate(void *chunk, __u64 offset, __u64 size)
{
	__u32 index = offset / PAGE;
	void *page = bpf_map_lookup_elem(chunk, &index);

	asm volatile("" : "+r"(offset)); // keeps the mask, which the verifier needs
	return page ? page + (offset & (PAGE - size)) : NULL;
}

// add orders the accesses around it, which an atomic does only if its result is used.
static __always_inline __u64 add(__u64 *word, __u64 delta)
{
	__u64 old = __sync_fetch_and_add(word, delta);

	asm volatile("" : "+r"(old));
	return old;
}

static __always_inline void leave_region(struct region *r)
{
	add(&r->state, -1);
}

// enter_region keeps an open region from being closed until leave_region.
static __always_inline struct region *enter_region(void *tables, __u32 id)
{
	struct region *r = locate(tables, (id >> 20) % REGIONS * sizeof(*r), sizeof(*r));

	if (!r || add(&r->state, 1) & REGION_OPEN)
		return r;
	leave_region(r);
	return NULL;
}
