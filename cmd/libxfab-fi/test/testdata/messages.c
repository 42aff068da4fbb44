// Messages between FI_EP_RDM endpoints.

#include <pthread.h>
#include <signal.h>

#include "harness.h"

#define MESSAGES (FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE)
#define ANY FI_ADDR_UNSPEC

static ssize_t trecvmsg(struct side *s, void *buf, size_t len, fi_addr_t from, uint64_t tag, int context, uint64_t flags)
{
	struct iovec iov = {buf, len};
	return fi_trecvmsg(s->ep, &(struct fi_msg_tagged){&iov, NULL, 1, from, tag, 0, CONTEXT(context)}, flags);
}

static ssize_t tsendmsg(struct side *s, void *buf, size_t len, uint64_t tag, int context, uint64_t flags)
{
	struct iovec iov = {buf, len};
	return fi_tsendmsg(s->ep, &(struct fi_msg_tagged){&iov, NULL, 1, s->peer, tag, 0, CONTEXT(context)}, flags);
}

TEST(tagged_and_untagged_stay_apart)
{
	struct side s = open_rdm(MESSAGES, 0);
	uint64_t top = (1ULL << 62) - 1;
	char buf[8];
	if (near) {
		OK(fi_inject(s.ep, "plain", 6, s.peer));
		OK(fi_tinjectdata(s.ep, "tag", 4, ~0ULL, s.peer, top));
		OK(fi_tinject(s.ep, "zero", 5, s.peer, 0));
		OK(fi_senddata(s.ep, NULL, 0, NULL, 0, s.peer, CONTEXT(1)));
		EQ(DONE(&s, 1).flags, FI_MSG | FI_SEND);
	} else {
		fi_addr_t from = 99;
		OK(fi_trecv(s.ep, buf, sizeof buf, NULL, ANY, 0, ~0ULL, CONTEXT(1)));
		struct fi_cq_tagged_entry e = DONE_FROM(&s, 1, &from);
		CHECK(e.tag == top && e.len == 4 && e.data == ~0ULL && from == s.peer && !strcmp(buf, "tag"));
		EQ(e.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
		OK(fi_recv(s.ep, buf, sizeof buf, NULL, ANY, CONTEXT(2)));
		EQ(DONE(&s, 2).flags, FI_MSG | FI_RECV);
		OK(strcmp(buf, "plain"));
		OK(fi_recv(s.ep, buf, sizeof buf, NULL, s.peer, CONTEXT(3)));
		e = DONE(&s, 3);
		CHECK(e.len == 0 && e.flags & FI_REMOTE_CQ_DATA);
	}
	meet();
	close_side(&s);
}

TEST(truncation_reports_the_rest)
{
	struct side s = open_rdm(MESSAGES, 0);
	static char buf[1 << 20];
	for (size_t size = 100; size < sizeof buf; size *= 100) {
		memset(buf, 0, sizeof buf);
		if (near) {
			fill(buf, size, 1);
			OK(fi_tsenddata(s.ep, buf, size, NULL, 5, s.peer, 7, CONTEXT(1)));
			DONE(&s, 1);
			continue;
		}
		OK(fi_trecv(s.ep, buf, 60, NULL, ANY, 7, 0, CONTEXT(1)));
		struct fi_cq_err_entry e = FAILS(&s, 1, FI_ETRUNC, "longer buffer");
		CHECK(e.len == 60 && e.olen == size - 60 && e.tag == 7 && e.data == 5 && filled(buf, 60, 1) && !buf[60]);
	}
	meet();
	close_side(&s);
}

TEST(peek_claim_and_discard)
{
	struct side s = open_rdm(MESSAGES, 0);
	char buf[8];
	OK(trecvmsg(&s, NULL, 0, s.peer, 1, 1, FI_PEEK));
	FAILS(&s, 1, FI_ENOMSG, "no matching message");
	meet();
	if (near) {
		OK(fi_tinject(s.ep, "a", 2, s.peer, 1));
		OK(fi_tinject(s.ep, "bb", 3, s.peer, 1));
		OK(fi_tinject(s.ep, "ccc", 4, s.peer, 1));
		OK(tsendmsg(&s, "dddd", 5, 1, 1, FI_TRANSMIT_COMPLETE));
		DONE(&s, 1);
	}
	meet();
	if (!near) {
		OK(trecvmsg(&s, NULL, 0, ANY, 1, 1, FI_PEEK));
		EQ(DONE(&s, 1).len, 2);
		OK(trecvmsg(&s, NULL, 0, s.peer, 1, 2, FI_PEEK | FI_CLAIM));
		EQ(DONE(&s, 2).len, 2);
		EQ(trecvmsg(&s, NULL, 0, ANY, 1, 2, FI_PEEK | FI_CLAIM), -FI_EINVAL);
		OK(trecvmsg(&s, NULL, 0, ANY, 1, 3, FI_PEEK | FI_DISCARD));
		EQ(DONE(&s, 3).len, 3);
		OK(trecvmsg(&s, NULL, 0, ANY, 1, 4, FI_PEEK | FI_CLAIM));
		EQ(DONE(&s, 4).len, 4);
		OK(trecvmsg(&s, buf, sizeof buf, ANY, 1, 5, 0));
		EQ(DONE(&s, 5).len, 5);
		OK(trecvmsg(&s, NULL, 0, ANY, 1, 4, FI_CLAIM | FI_DISCARD));
		DONE(&s, 4);
		OK(trecvmsg(&s, buf, sizeof buf, ANY, 1, 2, FI_CLAIM));
		DONE(&s, 2);
		OK(strcmp(buf, "a"));
		EQ(trecvmsg(&s, buf, sizeof buf, ANY, 1, 2, FI_CLAIM), -FI_EINVAL);
		OK(trecvmsg(&s, NULL, 0, ANY, 1, 1, FI_PEEK));
		FAILS(&s, 1, FI_ENOMSG, "no matching message");
	}
	meet();
	close_side(&s);
}

TEST(err_data_is_always_a_string)
{
	struct side s = open_rdm(MESSAGES, 0);
	char small[8];
	struct fi_cq_err_entry entry = {.err_data = small, .err_data_size = sizeof small};
	OK(trecvmsg(&s, NULL, 0, ANY, 1, 1, FI_PEEK));
	EQ(fi_cq_readerr(s.cq, &entry, 0), 1);
	OK(memcmp(small, "xfab: p", sizeof small));

	// An entry that is used again names the queue's buffer, which fitted a shorter sentence.
	OK(trecvmsg(&s, NULL, 0, ANY, 1, 1, FI_PEEK));
	entry = FAILS(&s, 1, FI_ENOMSG, "no matching message");
	size_t shorter = entry.err_data_size;
	OK(fi_trecv(s.ep, small, 1, NULL, ANY, 2, 0, CONTEXT(2)));
	OK(fi_tinject(s.ep, "long", 5, s.peer, 2));
	EQ(fi_cq_sread(s.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, TIMEOUT_MS), -FI_EAVAIL);
	EQ(fi_cq_readerr(s.cq, &entry, 0), 1);
	EQ(entry.err, FI_ETRUNC);
	CHECK(entry.err_data_size > shorter);
	OK(strcmp(entry.err_data, fi_cq_strerror(s.cq, entry.prov_errno, entry.err_data, NULL, 0)));
	meet();
	close_side(&s);
}

TEST(cancel_loses_no_message)
{
	struct side s = open_rdm(MESSAGES, 0);
	char buf[8];
	// One is in xfab's queue, and one waits for its connection.
	OK(fi_trecv(s.ep, buf, sizeof buf, NULL, ANY, 1, 0, CONTEXT(1)));
	OK(fi_trecv(s.ep, buf, sizeof buf, NULL, s.peer, 1, 0, CONTEXT(2)));
	for (int i = 2; i > 0; i--) {
		OK(fi_cancel(&s.ep->fid, CONTEXT(i)));
		FAILS(&s, i, FI_ECANCELED, "cancel");
	}
	EQ(fi_cancel(&s.ep->fid, CONTEXT(1)), -FI_ENOENT);
	meet();
	OK(fi_tinject(s.ep, "kept", 5, s.peer, 1));
	OK(fi_trecv(s.ep, buf, sizeof buf, NULL, s.peer, 1, 0, CONTEXT(3)));
	EQ(DONE(&s, 3).len, 5);
	meet();
	close_side(&s);
}

TEST(selective_completion_and_match_complete)
{
	struct side s;
	char buf[8] = "first";
	open_fabric(&s, hints_for(FI_EP_RDM, MESSAGES));
	open_endpoint(&s, s.info, FI_SELECTIVE_COMPLETION);
	introduce(&s);
	if (near) {
		OK(tsendmsg(&s, buf, 6, 1, 1, FI_INJECT | FI_MORE));
		strcpy(buf, "later");
		OK(tsendmsg(&s, buf, 6, 2, 2, FI_COMPLETION | FI_MATCH_COMPLETE));
		NOTHING(&s);
		meet();
		DONE(&s, 2);
	} else {
		char other[8];
		meet();
		memset(buf, 0, sizeof buf);
		OK(fi_trecv(s.ep, buf, sizeof buf, NULL, ANY, 1, 0, CONTEXT(1)));
		OK(fi_control(&s.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_RECV | FI_COMPLETION}));
		OK(fi_trecv(s.ep, other, sizeof other, NULL, ANY, 2, 0, CONTEXT(2)));
		DONE(&s, 2);
		CHECK(!strcmp(buf, "first") && !strcmp(other, "later"));
	}
	meet();
	close_side(&s);
}

// Both sides dial at once. Receives from the peer and from anyone alternate, so each
// message shows whether the receives were matched in the order posted.
TEST(crossed_dials_keep_order)
{
	enum { ROUNDS = 12, COUNT = 50 };
	for (int round = 0; round < ROUNDS; round++) {
		struct side s = open_rdm(MESSAGES, 0);
		int got[COUNT];
		for (int i = 0; i < COUNT; i++) {
			OK(fi_tinject(s.ep, &i, sizeof i, s.peer, 1));
			OK(fi_trecv(s.ep, &got[i], sizeof i, NULL, i % 2 ? ANY : s.peer, 1, 0, CONTEXT(i)));
		}
		for (int i = 0; i < COUNT; i++) {
			DONE(&s, i);
			EQ(got[i], i);
		}
		meet();
		close_side(&s);
	}
}

TEST(directed_receives_tell_senders_apart)
{
	struct side s = open_rdm(MESSAGES, 0);
	struct sockaddr_in name;
	fi_addr_t self, from;
	char buf[8];
	OK(fi_getname(&s.ep->fid, &name, &(size_t){sizeof name}));
	EQ(fi_av_insert(s.av, &name, 1, &self, 0, NULL), 1);
	OK(fi_tinject(s.ep, "self", 5, self, 1));
	OK(fi_tinject(s.ep, "peer", 5, s.peer, 1));
	OK(fi_trecv(s.ep, buf, sizeof buf, NULL, s.peer, 1, 0, CONTEXT(1)));
	DONE_FROM(&s, 1, &from);
	CHECK(from == s.peer && !strcmp(buf, "peer"));
	OK(fi_trecv(s.ep, buf, sizeof buf, NULL, self, 1, 0, CONTEXT(2)));
	DONE_FROM(&s, 2, &from);
	CHECK(from == self && !strcmp(buf, "self"));
	meet();
	close_side(&s);
}

// The far side listens on a known port of every address, and learns of the near side
// from its messages, the last of which it takes after the near side has gone.
TEST(a_stranger_is_heard)
{
	struct side s;
	struct sockaddr_in name;
	fi_addr_t from;
	open_fabric(&s, hints_for(FI_EP_RDM, MESSAGES));
	struct fi_info *info, *hints = hints_for(FI_EP_RDM, MESSAGES);
	OK(fi_getinfo(VERSION, NULL, near ? "0" : "7777", FI_SOURCE, hints, &info));
	open_endpoint(&s, info, 0);
	meet();
	if (near) {
		EQ(fi_av_insertsvc(s.av, getenv("FAR"), "7777", &s.peer, 0, NULL), 1);
		OK(fi_getname(&s.ep->fid, &name, &(size_t){sizeof name}));
		for (int i = 0; i < 3; i++)
			OK(fi_inject(s.ep, &name, sizeof name, s.peer));
		OK(fi_recv(s.ep, NULL, 0, NULL, s.peer, CONTEXT(1)));
		DONE(&s, 1);
		close_side(&s);
		meet();
		return;
	}
	OK(fi_recv(s.ep, &name, sizeof name, NULL, ANY, CONTEXT(1)));
	DONE_FROM(&s, 1, &from);
	EQ(from, FI_ADDR_NOTAVAIL);
	EQ(fi_av_insert(s.av, &name, 1, &s.peer, 0, NULL), 1);
	OK(fi_inject(s.ep, NULL, 0, s.peer));
	meet();
	for (int i = 0; i < 2; i++) {
		OK(fi_recv(s.ep, &name, sizeof name, NULL, s.peer, CONTEXT(2)));
		DONE_FROM(&s, 2, &from);
		EQ(from, s.peer);
	}
	close_side(&s);
}

TEST(close_delivers_injects)
{
	struct side s = open_rdm(MESSAGES, 0);
	for (int i = 0; i < 500; i++) {
		int got = -1;
		if (near) {
			OK(fi_inject(s.ep, &i, sizeof i, s.peer));
			continue;
		}
		OK(fi_recv(s.ep, &got, sizeof got, NULL, ANY, CONTEXT(1)));
		DONE(&s, 1);
		EQ(got, i);
	}
	close_side(&s);
}

TEST(full_queues_say_again)
{
	struct side s = open_rdm(MESSAGES, 0);
	size_t sent = 0;
	ssize_t err;
	if (near) {
		while (!(err = fi_send(s.ep, &sent, 0, NULL, s.peer, CONTEXT(1))))
			sent++;
		EQ(err, -FI_EAGAIN);
		EQ(sent, s.info->tx_attr->size);
		meet();
		while (sent--)
			DONE(&s, 1);
	} else {
		meet();
		for (size_t i = 0; i < s.info->rx_attr->size; i++)
			OK(fi_recv(s.ep, NULL, 0, NULL, ANY, CONTEXT(2)));
		EQ(fi_recv(s.ep, NULL, 0, NULL, ANY, CONTEXT(2)), -FI_EAGAIN);
		for (size_t i = 0; i < s.info->tx_attr->size; i++)
			DONE(&s, 2);
		OK(fi_recv(s.ep, NULL, 0, NULL, ANY, CONTEXT(2)));
	}
	meet();
	close_side(&s);
}

enum { PER_THREAD = 500 };

// Each thread has an endpoint and a queue of its own, in one domain.
static void *ping(void *arg)
{
	struct side *s = arg;
	for (int i = 0, got; i < PER_THREAD; i++) {
		OK(fi_recv(s->ep, &got, sizeof got, NULL, s->peer, CONTEXT(1)));
		OK(fi_inject(s->ep, &i, sizeof i, s->peer));
		DONE(s, 1);
		EQ(got, i);
	}
	return NULL;
}

static void *sleep_on(void *cq)
{
	EQ(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
	return NULL;
}

TEST(threads_share_a_domain)
{
	struct side s[3] = {open_rdm(MESSAGES, 0)};
	pthread_t threads[3];
	for (int i = 1; i < 3; i++) {
		s[i] = s[0];
		OK(fi_cq_open(s[i].domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &s[i].cq, NULL));
		open_endpoint(&s[i], s[i].info, 0);
		introduce(&s[i]);
	}
	for (int i = 0; i < 3; i++)
		OK(pthread_create(&threads[i], NULL, ping, &s[i]));
	for (int i = 0; i < 3; i++)
		OK(pthread_join(threads[i], NULL));
	OK(pthread_create(&threads[0], NULL, sleep_on, s[0].cq));
	usleep(20000);
	OK(fi_cq_signal(s[0].cq));
	OK(pthread_join(threads[0], NULL));
	meet();
	for (int i = 1; i < 3; i++) {
		OK(fi_close(&s[i].ep->fid));
		OK(fi_close(&s[i].cq->fid));
	}
	close_side(&s[0]);
}

TEST(a_restarted_peer_is_dialed_again)
{
	struct side s = open_rdm(MESSAGES, 0);
	for (int life = 0; life < 2; life++) {
		OK(near ? tsendmsg(&s, NULL, 0, 1, 1, FI_MATCH_COMPLETE) : trecvmsg(&s, NULL, 0, ANY, 1, 1, 0));
		DONE(&s, 1);
		if (near)
			OK(fi_recv(s.ep, NULL, 0, NULL, s.peer, CONTEXT(2)));
		meet();
		if (near) {
			FAILS(&s, 2, FI_ECONNRESET, "closed");
		} else {
			OK(fi_getname(&s.ep->fid, s.info->src_addr, &s.info->src_addrlen));
			OK(fi_close(&s.ep->fid));
			open_endpoint(&s, s.info, 0);
		}
		meet();
	}
	close_side(&s);
}

TEST(a_dead_peer_fails_what_waits_for_it)
{
	setenv("FI_XFAB_PEER_TIMEOUT", "2s", 1);
	struct side s = open_rdm(MESSAGES, 0);
	OK(fi_inject(s.ep, NULL, 0, s.peer));
	OK(fi_recv(s.ep, NULL, 0, NULL, s.peer, CONTEXT(1)));
	DONE(&s, 1);
	OK(fi_recv(s.ep, NULL, 0, NULL, s.peer, CONTEXT(2)));
	meet();
	if (!near)
		_exit(0);
	FAILS(&s, 2, FI_ECONNABORTED, getenv("FAR"));
	close_side(&s);
}

TEST(a_secret_must_match)
{
	char path[] = "secret-XXXXXX";
	dprintf(mkstemp(path), "the secret of the %s side, long enough for anyone\n", near ? "near" : "far");
	setenv("FI_XFAB_SECRET_FILE", path, 1);
	struct side s = open_rdm(MESSAGES, 0);
	if (near) {
		OK(fi_send(s.ep, NULL, 0, NULL, s.peer, CONTEXT(1)));
		FAILS(&s, 1, FI_EACCES, "ecret");
	}
	meet();
	close_side(&s);
}

TEST(ipv6)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, MESSAGES);
	fi_addr_t from;
	hints->addr_format = FI_SOCKADDR_IN6;
	struct side s = open_with(hints);
	OK(fi_inject(s.ep, NULL, 0, s.peer));
	OK(fi_recv(s.ep, NULL, 0, NULL, s.peer, CONTEXT(1)));
	DONE_FROM(&s, 1, &from);
	EQ(from, s.peer);
	meet();
	close_side(&s);
}
