// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The XDP program. It takes xfab's own packets and passes everything else on
// untouched, so it never drops what the kernel would have delivered.

#include "counters.h"
#include "packet.h"
#include "steer.h"

char _license[] SEC("license") = "Dual MIT/GPL";

// All headers are in a frame's first buffer, so jumbo frames need no more care.
SEC("xdp.frags")
int xfab(struct xdp_md *ctx)
{
	struct packet p;

	if (!parse(ctx, &p))
		return pass(FOREIGN);
	if (p.header->flags & FLAG_KERNEL_LANE)
		return pass(KERNEL_LANE);
	if (!for_this_host(&p))
		return pass(OTHER_HOST);
	return steer(ctx, &p);
}
