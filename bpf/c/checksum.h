// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// CRC32C and the Internet checksum, eight little-endian bytes at a time.

#pragma once

#include "packet.h"

// after[n][b] is the CRC of the byte b followed by n zeros. The loader fills it.
struct crc_table {
	__u32 after[8][256];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct crc_table);
} crc_tables SEC(".maps");

#define MAX_WORDS 64

struct digest {
	const struct crc_table *table;
	void *start, *end;
	__u64 sum;
	__u32 crc;
};

static long digest_word(__u32 index, struct digest *d)
{
	__u64 *next = d->start + 8 * (index % MAX_WORDS), word;
	__u32 crc = 0;

	if ((void *)(next + 1) > d->end)
		return 1;
	d->sum += (__u32)*next + (*next >> 32);
	word = *next ^ d->crc;
#pragma unroll
	for (int i = 0; i < 8; i++)
		crc ^= d->table->after[7 - i][word >> 8 * i & 0xFF];
	d->crc = crc;
	return 0;
}

// digest_of gives both checksums of a packet's first words. The verifier would
// follow every turn of a plain loop, and take half a second to load the program.
static __always_inline struct digest digest_of(const struct packet *p, const struct crc_table *t, __u32 words)
{
	struct digest d = {t, p->header, p->end, 0, ~0};

	bpf_loop(words, digest_word, &d, 0);
	d.crc = ~d.crc;
	return d;
}

// sum_finish never returns zero, which in UDP would mean that there is no checksum.
static __always_inline __u16 sum_finish(__u64 sum)
{
	return 0xFFFF - sum % 0xFFFF;
}
