// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// Every frame is counted once, by what became of it.

#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// Counters in counters.go says what each means.
enum outcome {
	REDIRECTED,
	FOREIGN,
	KERNEL_LANE,
	OTHER_HOST,
	UNCLAIMED,
	TOO_LONG,
	ANSWERED,
	UNLEASED,
	RING,
	RING_FULL,
	OUTCOMES,
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, OUTCOMES);
	__type(key, enum outcome);
	__type(value, __u64);
} counters SEC(".maps");

static __always_inline void count(enum outcome outcome)
{
	__u64 *n = bpf_map_lookup_elem(&counters, &outcome);

	if (n)
		++*n;
}

static __always_inline int pass(enum outcome why)
{
	count(why);
	return XDP_PASS;
}
