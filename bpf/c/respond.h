// SPDX-License-Identifier: MIT OR GPL-2.0-only
//
// Responding: a direct request is turned into its reply, which has the same
// length. Whatever is in any way wrong is left untouched for the process, which
// can say why. xdprma.Answer does the same in Go.

#pragma once

#include "checksum.h"
#include "memory.h"
#include "packet.h"
#include "session.h"

#define MAX_READ 256
#define REQUEST_WORDS 9 // before the CRC; padding follows that

enum verb { READ = 4, FETCH_ADD = 5, COMPARE_SWAP = 6 };

struct request {
	struct header header;
	__u64 op, offset, operand, expect;
	__u64 token[2];
	__u32 region;
	__u16 length;
	__u8 verb, unused;
	__u32 crc;
} __attribute__((packed));

// The data follows in whole words, and then the CRC.
struct reply {
	struct header header;
	__u64 op;
	__u16 length;
	__u8 verdict, by_program;
	__u32 unused;
} __attribute__((packed));

// reply_words counts the words before a reply's CRC: never fewer than before a request's.
static __always_inline __u64 reply_words(__u64 length)
{
	__u64 words = (sizeof(struct reply) + length + 7) / 8;

	return words > REQUEST_WORDS ? words : REQUEST_WORDS;
}

static __always_inline bool well_formed(const struct packet *p, const struct request *q, const struct crc_table *t)
{
	__u64 size = 8 * reply_words(q->length) + sizeof(q->crc);
	__u64 frame_len = (void *)q - (void *)p->eth + size;

	if (q->verb == READ ? q->length > MAX_READ : q->length != 8)
		return false;
	if (bpf_ntohs(p->udp->len) != sizeof(*p->udp) + size || p->frame_len != frame_len)
		return false;
	return frame_len <= (__u64)(p->end - (void *)p->eth) && q->crc == ~digest_of(t, q, REQUEST_WORDS).crc;
}

static __always_inline bool allowed(const struct region *r, const struct request *q)
{
	if ((r->token[0] ^ q->token[0]) | (r->token[1] ^ q->token[1]) || r->id != q->region)
		return false;
	if (q->offset > r->length || q->length > r->length - q->offset)
		return false;
	if (q->verb == READ)
		return r->rights & RIGHT_READ;
	return (q->verb == FETCH_ADD || q->verb == COMPARE_SWAP) && r->rights & RIGHT_ATOMIC && q->offset % 8 == 0;
}

// apply_once leaves an atomic's result in the session's entry, where a repeat finds it.
static __always_inline bool apply_once(struct session *s, const struct request *q, __u64 *word)
{
	if (q->op < s->op)
		return false;
	if (q->op == s->op)
		return true;
	s->result = q->verb == FETCH_ADD ? add(word, q->operand) : __sync_val_compare_and_swap(word, q->expect, q->operand);
	s->op = q->op;
	return true;
}

// The data of a reply: length bytes from at in the chunk.
struct data {
	void *chunk, *page; // page is the one in which held is
	__u64 at, length;
	__u64 held; // the aligned word in which the next byte is
	void *out, *end;
	struct digest digest;
};

// next_word returns the aligned word after the one that holds the byte at.
static __always_inline __u64 next_word(struct data *d, __u64 at)
{
	__u64 offset = (at + 8) & (PAGE - 8);
	void *page = offset ? d->page : locate(d->chunk, at + 8, PAGE);

	if (!page)
		return 0;
	d->page = page;
	asm volatile("" : "+r"(offset));
	return *(volatile __u64 *)(page + (offset & (PAGE - 8)));
}

static long copy_word(__u32 index, struct data *d)
{
	__u64 done = 8 * (index % (MAX_READ / 8)), shift = d->at % 8 * 8, word = 0;
	__u64 *out = d->out + done;

	if ((void *)(out + 1) > d->end)
		return 1;
	if (done < d->length) {
		word = d->held >> shift;
		d->held = next_word(d, d->at + done);
		word |= d->held << 1 << (63 - shift);
		if (d->length - done < 8)
			word &= (1ULL << d->length % 8 * 8) - 1;
	}
	*out = word;
	digest_word(&d->digest, word);
	return 0;
}

// write_reply returns the reply's share of the UDP checksum.
static __always_inline __u64 write_reply(const struct packet *p, const struct crc_table *t, struct data *d)
{
	struct reply *reply = (void *)p->header;
	__u64 words = reply_words(d->length);
	__u32 *crc;

	reply->header = (struct header){MAGIC, VERSION, DIRECT_REPLY, 0, reply->header.session ^ 1, 0};
	reply->length = d->length;
	reply->verdict = reply->unused = 0;
	reply->by_program = 1;
	d->digest = digest_of(t, reply, sizeof(*reply) / 8);
	d->out = reply + 1;
	d->end = p->end;
	// The verifier would follow every turn of a plain loop, for half a second.
	bpf_loop(words - sizeof(*reply) / 8, copy_word, d, 0);

	asm volatile("" : "+r"(words));
	crc = (void *)reply + 8 * (words % 64); // which bounds it for the verifier
	if ((void *)(crc + 1) <= p->end)
		*crc = ~d->digest.crc;
	return d->digest.sum + (__u32)~d->digest.crc;
}

#define SWAP(a, b) ({ typeof(a) was = (a); (a) = (b); (b) = was; })

// turn_around addresses the frame to its sender, as the kernel addressed the
// session's keepalive. sum is that of the UDP payload.
static __always_inline void turn_around(const struct packet *p, const struct session *s, __u64 sum)
{
	struct mac *mac = (void *)p->eth;
	__u32 *word;

	mac[1] = mac[0];
	mac[0] = s->next_hop;
	SWAP(p->udp->source, p->udp->dest);
	p->udp->check = 0; // which IPv4 allows
	if (p->family == IPV4) {
		struct iphdr *ip = (struct iphdr *)p->udp - 1;

		word = (void *)ip;
		SWAP(ip->saddr, ip->daddr);
		ip->tos = bpf_ntohl(s->ip_start) >> 16;
		ip->ttl = s->hop_limit;
		ip->check = 0;
		ip->check = sum_finish((__u64)word[0] + word[1] + word[2] + word[3] + word[4]);
	} else {
		struct ipv6hdr *ip = (struct ipv6hdr *)p->udp - 1;

		word = (void *)ip;
		SWAP(ip->saddr, ip->daddr);
		word[0] = s->ip_start;
		ip->hop_limit = s->hop_limit;
		for (int i = 2; i < 12; i++) // the addresses and the UDP header
			sum += word[i];
		p->udp->check = sum_finish(sum + p->udp->len + bpf_htons(IPPROTO_UDP));
	}
}

// serve carries out a request whose session and region are held.
static __always_inline bool serve(const struct packet *p, const struct crc_table *t, void *chunk, struct session *s,
				  const struct region *r)
{
	const struct request *q = (void *)p->header;
	struct data d = {.chunk = chunk, .at = r->start + q->offset, .length = q->length};
	__u64 offset = d.at, *word;

	if (!allowed(r, q) || !chunk || !(d.page = locate(chunk, d.at, PAGE)))
		return false;
	asm volatile("" : "+r"(offset));
	word = d.page + (offset & (PAGE - 8));
	if (q->verb == READ)
		d.held = *word;
	else if (apply_once(s, q, word))
		d.held = s->result;
	else
		return false;
	turn_around(p, s, write_reply(p, t, &d));
	return true;
}

// respond reports whether it has made the packet, which is for owner's port, its reply.
static __always_inline bool respond(const struct packet *p, __u32 owner, struct session *s)
{
	const struct request *q = (void *)p->header;
	const struct crc_table *t;
	bool served = false;
	struct region *r;
	__u32 zero = 0;
	void *tables;

	// Packets and atomics are little-endian. On other hosts the process answers.
	if (__BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
		return false;
	if (q->header.type != DIRECT_REQUEST || q->header.version != VERSION || (void *)(q + 1) > p->end)
		return false;
	if (!(t = bpf_map_lookup_elem(&crc_tables, &zero)) || !well_formed(p, q, t))
		return false;
	if (!(tables = find_chunk(owner, 0)) || !lock_session(s))
		return false;
	// The entry may have changed hands before it was locked.
	if (s->id == q->header.session && s->answers && leased(s, p) && (r = enter_region(tables, q->region))) {
		served = serve(p, t, r->chunk ? find_chunk(owner, r->chunk) : tables, s, r);
		leave_region(r);
	}
	unlock_session(s);
	return served;
}
