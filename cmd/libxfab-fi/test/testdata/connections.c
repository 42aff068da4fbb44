// FI_EP_MSG endpoints. The far side listens.

#include "harness.h"

struct event {
	fid_t fid;
	struct fi_info *info;
	char data[256];
	size_t len;
};

static struct event await(struct side *s, uint32_t want)
{
	struct event ev;
	struct fi_eq_err_entry error = {0};
	uint32_t kind;
	ssize_t n = fi_eq_sread(s->eq, &kind, &ev, offsetof(struct event, len), TIMEOUT_MS, 0);
	if (n == -FI_EAVAIL && fi_eq_readerr(s->eq, &error, 0) > 0)
		FAIL("%s", fi_eq_strerror(s->eq, error.prov_errno, error.err_data, NULL, 0));
	CHECK(n > 0);
	EQ(kind, want);
	ev.len = n - sizeof(struct fi_eq_cm_entry);
	return ev;
}

static struct fi_eq_err_entry await_error(struct side *s, int err, const char *words)
{
	struct fi_eq_err_entry error = {0};
	EQ(fi_eq_sread(s->eq, &(uint32_t){0}, &(struct event){0}, sizeof(struct event), TIMEOUT_MS, 0), -FI_EAVAIL);
	EQ(fi_eq_readerr(s->eq, &error, 0), sizeof(struct fi_eq_err_entry));
	const char *sentence = fi_eq_strerror(s->eq, error.prov_errno, error.err_data, NULL, 0);
	if (error.err != err || !strstr(sentence, words) || error.fid != &s->ep->fid || error.context != s)
		FAIL("failed with %d \"%s\", want %d \"%s\"", error.err, sentence, err, words);
	return error;
}

// prepare leaves the far side listening, and the near side with an endpoint and the address.
static struct fid_pep *prepare(struct side *s, struct sockaddr_in *name)
{
	struct fid_pep *pep = NULL;
	open_fabric(s, hints_for(FI_EP_MSG, EVERYTHING));
	if (near) {
		open_endpoint(s, s->info, 0);
	} else {
		OK(fi_passive_ep(s->fabric, s->info, &pep, NULL));
		EQ(fi_listen(pep), -FI_ENOEQ);
		OK(fi_pep_bind(pep, &s->eq->fid, 0));
		OK(fi_listen(pep));
		OK(fi_getname(&pep->fid, name, &(size_t){sizeof *name}));
	}
	swap(name, sizeof *name);
	return pep;
}

static void accept_one(struct side *s)
{
	struct event ev = await(s, FI_CONNREQ);
	open_endpoint(s, ev.info, 0);
	fi_freeinfo(ev.info);
	OK(fi_accept(s->ep, NULL, 0));
	await(s, FI_CONNECTED);
}

TEST(connect_use_and_shut_down)
{
	struct side s;
	struct sockaddr_in name, peer;
	struct fid_pep *pep = prepare(&s, &name);
	struct fid_mr *mr;
	char data[257], buf[8];
	uint64_t word = 0;
	fill(data, sizeof data, near);
	OK(fi_mr_reg(s.domain, &word, 8, FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	if (near) {
		EQ(fi_send(s.ep, NULL, 0, NULL, 0, NULL), -FI_ENOTCONN);
		EQ(fi_getpeer(s.ep, &peer, &(size_t){sizeof peer}), -FI_ENOTCONN);
		EQ(fi_connect(s.ep, &name, data, 257), -FI_EINVAL);
		EQ(fi_accept(s.ep, NULL, 0), -FI_EOPBADSTATE);
		OK(fi_recv(s.ep, buf, sizeof buf, NULL, 0, CONTEXT(1)));
		OK(fi_connect(s.ep, &name, data, 256));
		EQ(fi_connect(s.ep, &name, NULL, 0), -FI_EOPBADSTATE);
		struct event ev = await(&s, FI_CONNECTED);
		CHECK(ev.fid == &s.ep->fid && ev.len == 100 && filled(ev.data, 100, !near));
		OK(fi_getpeer(s.ep, &peer, &(size_t){sizeof peer}));
		OK(memcmp(&peer, &name, sizeof peer));
	} else {
		struct event ev = await(&s, FI_CONNREQ);
		CHECK(ev.fid == &pep->fid && ev.len == 256 && filled(ev.data, 256, !near) && ev.info->dest_addr);
		open_endpoint(&s, ev.info, 0);
		EQ(fi_endpoint(s.domain, ev.info, &(struct fid_ep *){0}, NULL), -FI_EINVAL);
		fi_freeinfo(ev.info);
		OK(fi_recv(s.ep, buf, sizeof buf, NULL, 0, CONTEXT(1)));
		OK(fi_accept(s.ep, data, 100));
		CHECK(await(&s, FI_CONNECTED).fid == &s.ep->fid);
		OK(fi_close(&pep->fid)); // the connection outlives it
	}
	OK(fi_inject(s.ep, "hello", 6, 0));
	EQ(DONE(&s, 1).len, 6);
	meet();
	OK(fi_inject_writedata(s.ep, &(uint64_t){9}, 8, 4, 0, 0, 1));
	EQ(DONE(&s, 0).data, 4);
	EQ(word, 9);

	OK(fi_recv(s.ep, buf, sizeof buf, NULL, 0, CONTEXT(2)));
	meet();
	if (near) {
		OK(fi_shutdown(s.ep, 0));
		CHECK(await(&s, FI_SHUTDOWN).fid == &s.ep->fid);
		FAILS(&s, 2, FI_ECANCELED, "closed");
	} else {
		CHECK(await(&s, FI_SHUTDOWN).fid == &s.ep->fid);
		FAILS(&s, 2, FI_ECONNRESET, "closed");
	}
	OK(fi_send(s.ep, NULL, 0, NULL, 0, CONTEXT(3)));
	FAILS(&s, 3, near ? FI_ECANCELED : FI_ECONNRESET, "closed");
	meet();
	OK(fi_close(&mr->fid));
	close_side(&s);
}

TEST(connections_keep_their_messages_apart)
{
	enum { COUNT = 4 };
	struct side s;
	struct sockaddr_in name;
	struct fid_pep *pep = prepare(&s, &name);
	struct fid_ep *eps[COUNT];
	for (int i = 0; i < COUNT; i++) {
		if (near) {
			if (i > 0)
				open_endpoint(&s, s.info, 0);
			OK(fi_connect(s.ep, &name, NULL, 0));
			await(&s, FI_CONNECTED);
		} else {
			accept_one(&s);
		}
		OK(fi_inject(eps[i] = s.ep, &i, sizeof i, 0));
	}
	for (int i = COUNT - 1, got; i >= 0; i--) {
		OK(fi_recv(eps[i], &got, sizeof got, NULL, 0, CONTEXT(1)));
		DONE(&s, 1);
		EQ(got, i);
		OK(fi_recv(eps[i], &got, sizeof got, NULL, 0, CONTEXT(1)));
		OK(fi_cancel(&eps[i]->fid, CONTEXT(1)));
		FAILS(&s, 1, FI_ECANCELED, "cancel");
		meet();
		OK(fi_close(&eps[i]->fid));
	}
	if (pep)
		OK(fi_close(&pep->fid));
	s.ep = NULL;
	close_side(&s);
}

TEST(accept_then_leave_is_no_rejection)
{
	struct side s;
	struct sockaddr_in name;
	struct fid_pep *pep = prepare(&s, &name);
	for (int i = 0; i < 20; i++) {
		if (near) {
			if (i > 0)
				open_endpoint(&s, s.info, 0);
			OK(fi_connect(s.ep, &name, NULL, 0));
			await(&s, FI_CONNECTED);
			await(&s, FI_SHUTDOWN);
		} else {
			accept_one(&s);
			if (i % 2)
				OK(fi_shutdown(s.ep, 0));
		}
		OK(fi_close(&s.ep->fid));
	}
	meet();
	if (pep)
		OK(fi_close(&pep->fid));
	s.ep = NULL;
	close_side(&s);
}

TEST(buffers_end_with_their_connection)
{
	struct side s;
	struct sockaddr_in name;
	struct fid_pep *pep = prepare(&s, &name);
	char buf[3][8];
	if (near) {
		OK(fi_setopt(&s.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){4}, sizeof(size_t)));
		for (int i = 0; i < 3; i++) {
			struct fi_msg m = {&(struct iovec){buf[i], 8}, NULL, 1, .context = CONTEXT(i)};
			OK(fi_recvmsg(s.ep, &m, FI_MULTI_RECV));
		}
		OK(fi_connect(s.ep, &name, NULL, 0));
		for (int i = 0; i < 3; i++)
			EQ(*(int *)DONE(&s, i / 2).buf, i);
		int released = 0;
		for (int i = 0; i < 2; i++) {
			struct fi_cq_err_entry e = {0};
			EQ(fi_cq_sread(s.cq, &e, 1, NULL, TIMEOUT_MS), -FI_EAVAIL);
			EQ(fi_cq_readerr(s.cq, &e, 0), 1);
			CHECK(e.err == FI_ECONNRESET && e.flags & FI_MULTI_RECV);
			released |= (uintptr_t)e.op_context;
		}
		EQ(released, 1 | 2);
	} else {
		accept_one(&s);
		for (int i = 0; i < 3; i++)
			OK(fi_inject(s.ep, &i, sizeof i, 0));
		OK(fi_shutdown(s.ep, 0));
		OK(fi_close(&pep->fid));
	}
	meet();
	close_side(&s);
}

TEST(a_request_waits_for_a_slow_program)
{
	struct side s;
	struct sockaddr_in name;
	setenv("FI_XFAB_PEER_TIMEOUT", "1s", 1);
	struct fid_pep *pep = prepare(&s, &name);
	if (near) {
		OK(fi_connect(s.ep, &name, NULL, 0));
		await(&s, FI_CONNECTED);
	} else {
		usleep(1300000);
		accept_one(&s);
		OK(fi_close(&pep->fid));
	}
	meet();
	close_side(&s);
}

TEST(a_passive_endpoint_lends_its_name)
{
	struct side s;
	struct sockaddr_in name, own;
	struct fid_pep *pep = prepare(&s, &name);
	if (near) {
		OK(fi_close(&s.ep->fid));
		OK(fi_passive_ep(s.fabric, s.info, &pep, NULL));
		own = *(struct sockaddr_in *)s.info->src_addr;
		own.sin_port = htons(7000);
		EQ(fi_setname(&pep->fid, &own, 4), -FI_EINVAL);
		OK(fi_setname(&pep->fid, &own, sizeof own));
		s.info->handle = &pep->fid;
		open_endpoint(&s, s.info, 0);
		OK(fi_connect(s.ep, &name, NULL, 0));
		await(&s, FI_CONNECTED);
	} else {
		EQ(fi_setname(&pep->fid, s.info->src_addr, sizeof own), -FI_EOPBADSTATE);
		accept_one(&s);
		OK(fi_getpeer(s.ep, &own, &(size_t){sizeof own}));
		EQ(ntohs(own.sin_port), 7000);
	}
	OK(fi_close(&pep->fid));
	meet();
	close_side(&s);
}

TEST(rejection_carries_data)
{
	struct side s;
	struct sockaddr_in name;
	struct fid_pep *pep = prepare(&s, &name);
	char data[256];
	fill(data, sizeof data, 0);
	if (near) {
		OK(fi_recv(s.ep, NULL, 0, NULL, 0, CONTEXT(1)));
		OK(fi_connect(s.ep, &name, NULL, 0));
		struct fi_eq_err_entry e = await_error(&s, FI_ECONNREFUSED, "fi_reject");
		CHECK(e.err_data_size == sizeof data && filled(e.err_data, sizeof data, 0));
		FAILS(&s, 1, FI_ECONNREFUSED, "fi_reject");
		EQ(fi_recv(s.ep, NULL, 0, NULL, 0, NULL), -FI_ENOTCONN);
	} else {
		struct event ev = await(&s, FI_CONNREQ);
		OK(fi_reject(pep, ev.info->handle, data, sizeof data));
		EQ(fi_reject(pep, ev.info->handle, NULL, 0), -FI_EINVAL);
		EQ(fi_endpoint(s.domain, ev.info, &s.ep, NULL), -FI_EINVAL);
		fi_freeinfo(ev.info);
	}
	meet();
	if (pep)
		OK(fi_close(&pep->fid));
	close_side(&s);
}

TEST(a_listener_closes_on_a_request)
{
	struct side s;
	struct sockaddr_in name;
	struct fid_pep *pep = prepare(&s, &name);
	if (near) {
		OK(fi_connect(s.ep, &name, NULL, 0));
		await_error(&s, FI_ECONNREFUSED, getenv("FAR"));
	} else {
		fi_freeinfo(await(&s, FI_CONNREQ).info);
		OK(fi_close(&pep->fid));
	}
	meet();
	close_side(&s);
}

TEST(connect_to_the_wrong_thing)
{
	struct side s, rdm = open_rdm(FI_MSG, 0);
	struct sockaddr_in name;
	OK(fi_av_lookup(rdm.av, rdm.peer, &name, &(size_t){sizeof name}));
	open_fabric(&s, hints_for(FI_EP_MSG, FI_MSG));
	open_endpoint(&s, s.info, 0);
	OK(fi_connect(s.ep, &name, NULL, 0));
	await_error(&s, FI_ECONNREFUSED, "FI_EP_RDM");
	OK(fi_close(&s.ep->fid));

	open_endpoint(&s, s.info, 0);
	EQ(fi_connect(s.ep, &(struct sockaddr_in){AF_UNIX}, NULL, 0), -FI_EINVAL);
	EQ(fi_connect(s.ep, NULL, NULL, 0), -FI_EINVAL);
	name.sin_port = htons(9);
	OK(fi_connect(s.ep, &name, NULL, 0));
	await_error(&s, FI_ECONNREFUSED, "nothing listens");
	meet();
	close_side(&s);
	close_side(&rdm);
}
