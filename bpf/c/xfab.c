// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The XDP program. It takes the packets of leased sessions and passes everything
// else on untouched, so it never drops what the kernel would have delivered.

#include "counters.h"
#include "packet.h"
#include "respond.h"
#include "session.h"
#include "steer.h"

char _license[] SEC("license") = "Dual MIT/GPL";

// take decides on a packet. If it is split, p points into a copy of its headers.
static __always_inline int take(struct xdp_md *ctx, struct packet *p, const bool split)
{
	const struct claim *claim;
	struct session *s;

	if (p->header->flags & FLAG_KERNEL_LANE || p->header->type >= HANDSHAKE)
		return pass(KERNEL_LANE);
	if (!(claim = find_claim(ctx->rx_queue_index, p)))
		return pass(UNCLAIMED);
	p->ifindex = ctx->ingress_ifindex;
	if (!(s = find_session(claim->owner, p->header->session)) || !leased(s, p))
		return pass(UNLEASED);
	if (!addressed(s, p))
		return pass(OTHER_HOST);
	// A socket for frames of one buffer would get only the first.
	if (split && claim->max_frame <= PAGE)
		return pass(TOO_LONG);
	if (split || !respond(p, claim->owner, s))
		return steer(ctx->rx_queue_index, claim, p);
	count(ANSWERED);
	return XDP_TX;
}

// take_split is for drivers that leave the first buffer short or empty, as mlx5 does at a jumbo MTU.
static __always_inline int take_split(struct xdp_md *ctx)
{
	struct {
		__u16 align;
		__u8 bytes[LONGEST_HEADERS];
	} __attribute__((aligned(8))) copy = {};
	__u64 length = bpf_xdp_get_buff_len(ctx);
	struct packet p;

	if (length > sizeof(copy.bytes))
		length = sizeof(copy.bytes);
	if (length < ETH_HLEN || bpf_xdp_load_bytes(ctx, 0, copy.bytes, length))
		return pass(FOREIGN);
	if (!parse(copy.bytes, copy.bytes + sizeof(copy.bytes), &p) || (__u64)((void *)p.header - (void *)p.eth) + SHORTEST_PACKET > length)
		return pass(FOREIGN);
	return take(ctx, &p, true);
}

SEC("xdp.frags")
int xfab(struct xdp_md *ctx)
{
	void *start = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	struct packet p;

	if (parse(start, end, &p))
		return take(ctx, &p, false);
	if (start + LONGEST_HEADERS > end && bpf_xdp_get_buff_len(ctx) > (__u64)(end - start))
		return take_split(ctx);
	return pass(FOREIGN);
}
