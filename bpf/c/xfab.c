// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// The XDP and tc programs. They take the packets of leased sessions and pass everything
// else on untouched, so they never drop what the kernel would have delivered.

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "counters.h"
#include "packet.h"
#include "respond.h"
#include "ring.h"
#include "session.h"
#include "steer.h"

char _license[] SEC("license") = "Dual MIT/GPL";

static __always_inline bool for_socket(const struct packet *p)
{
	return p->header->flags & FLAG_KERNEL_LANE || p->header->type >= HANDSHAKE;
}

// take decides on a packet. If it is split, p points into a copy of its headers.
static __always_inline int take(struct xdp_md *ctx, struct packet *p, const bool split)
{
	const struct claim *claim;
	struct session *s;

	if (for_socket(p))
		return pass(KERNEL_LANE);
	p->ifindex = ctx->ingress_ifindex;
	// A ring's owner gets no answers sent for it, since it may have no right to send frames.
	if (!(claim = find_claim(ctx->rx_queue_index, p))) {
		enum outcome outcome = to_ring(XDP, ctx, p);

		count(outcome);
		return outcome == RING ? XDP_DROP : XDP_PASS;
	}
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

struct headers {
	__u16 align;
	__u8 bytes[LONGEST_HEADERS];
} __attribute__((aligned(8)));

// parse_copy is parse for a frame whose headers may not be in one buffer.
static __always_inline bool parse_copy(const enum hook hook, void *ctx, __u64 length, struct headers *copy, struct packet *p)
{
	if (length > sizeof(copy->bytes))
		length = sizeof(copy->bytes);
	asm volatile("" : "+r"(length));
	if (length < ETH_HLEN || load_bytes(hook, ctx, copy->bytes, length) || !parse(copy->bytes, copy->bytes + sizeof(copy->bytes), p))
		return false;
	return (__u64)((void *)p->header - (void *)p->eth) + SHORTEST_PACKET <= length;
}

// take_split is for drivers that leave the first buffer short or empty, as mlx5 does at a jumbo MTU.
static __always_inline int take_split(struct xdp_md *ctx)
{
	struct headers copy = {};
	struct packet p;

	return parse_copy(XDP, ctx, bpf_xdp_get_buff_len(ctx), &copy, &p) ? take(ctx, &p, true) : pass(FOREIGN);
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

// may_be_udp spares other traffic the copy, which may reach into memory that no cache holds.
static __always_inline bool may_be_udp(const struct __sk_buff *skb)
{
	struct iphdr *ip = (void *)(long)skb->data + ETH_HLEN;

	if ((void *)(ip + 1) > (void *)(long)skb->data_end)
		return true;
	return (skb->protocol == bpf_htons(ETH_P_IP) ? ip->protocol : ((struct ipv6hdr *)ip)->nexthdr) == IPPROTO_UDP;
}

SEC("tc")
int xfab_tc(struct __sk_buff *skb)
{
	enum outcome outcome = FOREIGN;
	struct headers copy = {};
	struct packet p;

	if (may_be_udp(skb) && skb->pkt_type == PACKET_HOST && !skb->vlan_present && parse_copy(TC, skb, skb->len, &copy, &p)) {
		p.ifindex = skb->ifindex;
		// What GRO has joined may hold a keepalive, and the socket takes it in one piece anyway.
		outcome = for_socket(&p) || skb->gso_size ? KERNEL_LANE : to_ring(TC, skb, &p);
	}
	count(outcome);
	return outcome == RING ? TC_ACT_SHOT : TC_ACT_UNSPEC; // tcx would pass on what is TC_ACT_STOLEN
}

// The kernel empties this when its last descriptor is closed.
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} running SEC(".maps");

// xfab_filter is for a tc filter, which unlike a link outlives the process that added it.
SEC("tc")
int xfab_filter(struct __sk_buff *skb)
{
	bpf_tail_call(skb, &running, 0);
	return TC_ACT_UNSPEC;
}
