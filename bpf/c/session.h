// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The session table, which a port's owner writes and sessions_unsafe.go
// explains. The program takes only packets of a session whose lease runs.

#pragma once

#include "memory.h"
#include "packet.h"

#define SESSION_CHUNK 15
#define BUCKETS 512
#define BUCKET_SESSIONS 32

struct session {
	// All that steering reads is in one cache line.
	__u64 id, expiry;
	struct address remote, local;
	__u32 ifindex;
	__u16 port; // the remote one
	struct mac mac;
	__u8 answers, hop_limit;
	__u16 unused;

	__u64 lock;
	__u64 op, result; // of its latest atomic
	__be32 ip_start;
	struct mac next_hop;
	__u16 spare[15];
};

_Static_assert(BUCKET_SESSIONS * sizeof(struct session) == PAGE, "a bucket is a page");

static __always_inline struct session *find_session(__u32 owner, __u64 id)
{
	void *table = find_chunk(owner, SESSION_CHUNK);
	struct session *bucket;

	if (!table || !id || !(bucket = locate(table, (id >> 1) % BUCKETS * PAGE, PAGE)))
		return NULL;
#pragma nounroll
	for (__u64 i = 0; i < BUCKET_SESSIONS; i++) {
		__u64 at = (id >> 32) + i;

		asm volatile("" : "+r"(at)); // the verifier then follows one path, and not one for each entry
		if (bucket[at % BUCKET_SESSIONS].id == id)
			return &bucket[at % BUCKET_SESSIONS];
	}
	return NULL;
}

// addressed is false for what the host would route, bridge or ignore.
static __always_inline bool addressed(const struct session *s, const struct packet *p)
{
	const struct mac *to = (void *)p->eth->h_dest;

	return same_address(s->local, p->to) && s->mac.word[0] == to->word[0] && s->mac.word[1] == to->word[1] &&
	       s->mac.word[2] == to->word[2];
}

// leased is whether the kernel has lately delivered a packet that came this very way.
static __always_inline bool leased(const struct session *s, const struct packet *p)
{
	return s->ifindex == p->ifindex && s->port == bpf_ntohs(p->udp->source) && same_address(s->remote, source(p)) &&
	       bpf_ktime_get_coarse_ns() < s->expiry;
}

// lock_session does not wait for an entry that is locked.
static __always_inline bool lock_session(struct session *s)
{
	return __sync_val_compare_and_swap(&s->lock, 0, 1) == 0;
}

static __always_inline void unlock_session(struct session *s)
{
	add(&s->lock, -1);
}
