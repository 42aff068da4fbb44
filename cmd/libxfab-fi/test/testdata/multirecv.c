// FI_MULTI_RECV. The near side sends.

#include "harness.h"

static struct side open_multi(enum fi_progress progress, size_t min)
{
	struct side s;
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | FI_MULTI_RECV | FI_DIRECTED_RECV);
	hints->domain_attr->data_progress = progress;
	open_fabric(&s, hints);
	open_endpoint(&s, s.info, 0);
	OK(fi_setopt(&s.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &min, sizeof min));
	introduce(&s);
	return s;
}

static ssize_t post(struct side *s, void *buf, size_t len, fi_addr_t from, int context)
{
	return fi_recvmsg(s->ep, &(struct fi_msg){&(struct iovec){buf, len}, NULL, 1, from, CONTEXT(context)}, FI_MULTI_RECV);
}

TEST(buffers_fill_in_order)
{
	struct side s = open_multi(FI_PROGRESS_MANUAL, 10);
	static const size_t sizes[] = {30, 0, 60, 1, /* the next buffer */ 85, 20, /* a plain receive */ 5};
	char first[100], second[100], plain[100];
	if (near) {
		for (int i = 0; i < 7; i++) {
			fill(first, sizes[i], i);
			OK(fi_injectdata(s.ep, first, sizes[i], i, s.peer));
		}
		NOTHING(&s);
	} else {
		EQ(post(&s, first, 100, s.peer, 1), -FI_EINVAL);
		OK(post(&s, first, 100, FI_ADDR_UNSPEC, 1));
		OK(post(&s, second, 100, FI_ADDR_UNSPEC, 2));
		OK(fi_recv(s.ep, plain, 100, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
		for (size_t i = 0, at = 0; i < 4; at += sizes[i++]) {
			struct fi_cq_tagged_entry e = DONE(&s, 1);
			CHECK(e.data == i && e.len == sizes[i] && (!e.len || e.buf == first + at) && filled(e.buf, e.len, i));
			EQ(e.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA | (i == 3 ? FI_MULTI_RECV : 0));
		}
		CHECK(DONE(&s, 2).buf == second);
		struct fi_cq_err_entry cut = FAILS(&s, 2, FI_ETRUNC, "cut");
		CHECK(cut.len == 15 && cut.olen == 5 && cut.flags & FI_MULTI_RECV && filled(second + 85, 15, 5));
		CHECK(DONE(&s, 3).len == 5 && filled(plain, 5, 6));

		for (int i = 4; i <= 7; i++)
			OK(post(&s, first, 100, FI_ADDR_UNSPEC, i));
		for (int i = 5; i >= 4; i--) { // one that waits, then the one in use; two are left to fi_close
			OK(fi_cancel(&s.ep->fid, CONTEXT(i)));
			CHECK(FAILS(&s, i, FI_ECANCELED, "cancel").flags & FI_MULTI_RECV);
		}
	}
	meet();
	close_side(&s);
}

// The short message ends before the long one, and the receiver does not poll meanwhile.
TEST(a_buffer_is_released_after_its_long_message)
{
	enum { LONG = 1 << 20 };
	static char buf[LONG + 8];
	struct side s = open_multi(FI_PROGRESS_AUTO, 1);
	if (near) {
		fill(buf, LONG, 1);
		OK(fi_send(s.ep, buf, LONG, NULL, s.peer, CONTEXT(1)));
		OK(fi_inject(s.ep, "the end", 8, s.peer));
		DONE(&s, 1);
	} else {
		OK(post(&s, buf, sizeof buf, FI_ADDR_UNSPEC, 1));
	}
	meet();
	if (!near) {
		CHECK(!(DONE(&s, 1).flags & FI_MULTI_RECV));
		CHECK(DONE(&s, 1).flags & FI_MULTI_RECV);
		CHECK(filled(buf, LONG, 1) && !strcmp(buf + LONG, "the end"));
	}
	meet();
	close_side(&s);
}

TEST(a_buffer_fills_at_the_limit_on_receives)
{
	enum { COUNT = 50 };
	int got[COUNT];
	struct side s = open_multi(FI_PROGRESS_MANUAL, 1);
	if (!near) {
		OK(post(&s, got, sizeof got, FI_ADDR_UNSPEC, 1));
		while (!fi_trecv(s.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL))
			continue;
	}
	meet();
	for (int i = 0; i < COUNT; i++) {
		if (near)
			OK(fi_inject(s.ep, &i, sizeof i, s.peer));
		else
			EQ(*(int *)DONE(&s, 1).buf, i);
	}
	meet();
	close_side(&s);
}
