// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The XDP program. It takes xfab's own packets and passes everything else on
// untouched, so it never drops what the kernel would have delivered.

#include "counters.h"
#include "packet.h"
#include "respond.h"
#include "steer.h"

char _license[] SEC("license") = "Dual MIT/GPL";

// All headers are in a frame's first buffer, so jumbo frames need no more care.
SEC("xdp.frags")
int xfab(struct xdp_md *ctx)
{
	const struct claim *claim;
	struct packet p;

	if (!parse(ctx, &p))
		return pass(FOREIGN);
	if (p.header->flags & FLAG_KERNEL_LANE)
		return pass(KERNEL_LANE);
	if (!for_this_host(&p))
		return pass(OTHER_HOST);
	if (!(claim = find_claim(ctx->rx_queue_index, &p)))
		return pass(UNCLAIMED);
	if (!respond(&p, claim->owner))
		return steer(ctx->rx_queue_index, claim, &p);
	count(ANSWERED);
	return XDP_TX;
}
