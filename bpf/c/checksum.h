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

struct digest {
	const struct crc_table *table;
	__u64 sum;
	__u32 crc;
};

static __always_inline void digest_word(struct digest *d, __u64 word)
{
	const __u32(*after)[256] = d->table->after;
	__u32 low = word ^ d->crc, high = word >> 32;
	// This half does not wait for the word before.
	__u32 crc = after[3][high & 0xFF] ^ after[2][high >> 8 & 0xFF] ^ after[1][high >> 16 & 0xFF] ^ after[0][high >> 24];

	asm volatile("" : "+r"(crc));
	d->crc = crc ^ after[7][low & 0xFF] ^ after[6][low >> 8 & 0xFF] ^ after[5][low >> 16 & 0xFF] ^ after[4][low >> 24];
	d->sum += (__u32)word + (word >> 32);
}

static __always_inline struct digest digest_of(const struct crc_table *t, const void *start, const int words)
{
	struct digest d = {t, 0, ~0};

#pragma unroll
	for (int i = 0; i < words; i++)
		digest_word(&d, ((const __u64 *)start)[i]);
	return d;
}

// sum_finish never returns zero, which in UDP would mean that there is no checksum.
static __always_inline __u16 sum_finish(__u64 sum)
{
	return 0xFFFF - sum % 0xFFFF;
}
