// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// Recognising an xfab packet.

#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define MAGIC 0xFA
#define VERSION 2
#define DIRECT_REQUEST 2
#define DIRECT_REPLY 3
#define HANDSHAKE 16 // and every type above
#define FLAG_KERNEL_LANE 0x01
#define SHORTEST_PACKET 20 // a header and a checksum
#define LONGEST_HEADERS (ETH_HLEN + sizeof(struct ipv6hdr) + sizeof(struct udphdr) + SHORTEST_PACKET)
#define IPV4_FRAGMENT 0x3FFF // "more fragments" and the offset

enum family { IPV4 = 1, IPV6 = 2 };

// An IPv6 address, or an IPv4 address as ::ffff:a.b.c.d.
struct address {
	__be32 word[4];
};

struct mac {
	__u16 word[3];
};

struct header {
	__u8 magic, version, type, flags;
	__le64 session;
	__le32 number;
} __attribute__((packed));

struct packet {
	struct ethhdr *eth;
	struct udphdr *udp;
	struct header *header;
	void *end;
	struct address to;
	enum family family;
	__u32 frame_len; // by the IP header, so without Ethernet padding
	__u32 ifindex;
};

static __always_inline bool same_address(struct address a, struct address b)
{
	return !((a.word[0] ^ b.word[0]) | (a.word[1] ^ b.word[1]) | (a.word[2] ^ b.word[2]) | (a.word[3] ^ b.word[3]));
}

// source is the sender's address, or none if that is an IPv4 address in disguise.
static __always_inline struct address source(const struct packet *p)
{
	struct address from = {};

	if (p->family == IPV4)
		return (struct address){{0, 0, bpf_htonl(0xFFFF), ((struct iphdr *)p->udp - 1)->saddr}};
	from = *(struct address *)&((struct ipv6hdr *)p->udp - 1)->saddr;
	return from.word[0] || from.word[1] ? from : (struct address){};
}

static __always_inline bool parse_ipv4(struct iphdr *ip, void *end, struct packet *p)
{
	if ((void *)(ip + 1) > end || ip->version != 4 || ip->ihl != 5)
		return false;
	if (ip->protocol != IPPROTO_UDP || ip->frag_off & bpf_htons(IPV4_FRAGMENT))
		return false;
	p->udp = (void *)(ip + 1);
	p->to = (struct address){{0, 0, bpf_htonl(0xFFFF), ip->daddr}};
	p->family = IPV4;
	p->frame_len = ETH_HLEN + bpf_ntohs(ip->tot_len);
	return true;
}

// Fragments have an extension header, and so are not UDP here.
static __always_inline bool parse_ipv6(struct ipv6hdr *ip, void *end, struct packet *p)
{
	if ((void *)(ip + 1) > end || ip->version != 6 || ip->nexthdr != IPPROTO_UDP)
		return false;
	p->udp = (void *)(ip + 1);
	p->to = *(struct address *)&ip->daddr;
	p->family = IPV6;
	p->frame_len = ETH_HLEN + sizeof(*ip) + bpf_ntohs(ip->payload_len);
	// An IPv4 address in disguise would match that address's entries.
	return p->to.word[0] || p->to.word[1];
}

// parse accepts whole UDP datagrams, with no VLAN tag or IP option, that start
// with the magic byte.
static __always_inline bool parse(void *start, void *end, struct packet *p)
{
	bool ok = false;

	p->eth = start;
	p->end = end;
	if ((void *)(p->eth + 1) > end)
		return false;
	if (p->eth->h_proto == bpf_htons(ETH_P_IP))
		ok = parse_ipv4((void *)(p->eth + 1), end, p);
	else if (p->eth->h_proto == bpf_htons(ETH_P_IPV6))
		ok = parse_ipv6((void *)(p->eth + 1), end, p);
	if (!ok)
		return false;

	p->header = (void *)(p->udp + 1);
	if ((void *)p->header + SHORTEST_PACKET > end)
		return false;
	return bpf_ntohs(p->udp->len) >= sizeof(*p->udp) + SHORTEST_PACKET && p->header->magic == MAGIC;
}
