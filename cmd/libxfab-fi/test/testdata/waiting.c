// Counters, poll sets, descriptors to wait on, and the program's own events.

#include <fcntl.h>
#include <poll.h>

#include "harness.h"

static bool readable(struct fid *fid, int timeout)
{
	struct pollfd p = {.events = POLLIN};
	OK(fi_control(fid, FI_GETWAIT, &p.fd));
	return poll(&p, 1, timeout) == 1;
}

TEST(counters_count_each_kind)
{
	struct side s;
	struct fid_cntr *accesses, *sends, *receives;
	struct fid_mr *mr;
	uint64_t word = 0, got;
	open_fabric(&s, hints_for(FI_EP_RDM, EVERYTHING));
	struct fi_cntr_attr attr = {.wait_obj = FI_WAIT_FD};
	OK(fi_cntr_open(s.domain, &attr, &accesses, NULL));
	OK(fi_cntr_open(s.domain, &attr, &sends, NULL));
	OK(fi_cntr_open(s.domain, &attr, &receives, NULL));
	OK(fi_endpoint(s.domain, s.info, &s.ep, NULL));
	OK(fi_ep_bind(s.ep, &s.av->fid, 0));
	OK(fi_ep_bind(s.ep, &s.cq->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
	OK(fi_ep_bind(s.ep, &accesses->fid, FI_READ | FI_WRITE));
	EQ(fi_ep_bind(s.ep, &sends->fid, FI_REMOTE_WRITE), -FI_EBADFLAGS);
	EQ(fi_ep_bind(s.ep, &sends->fid, FI_SEND | FI_WRITE), -FI_EINVAL);
	OK(fi_ep_bind(s.ep, &sends->fid, FI_SEND));
	OK(fi_ep_bind(s.ep, &receives->fid, FI_RECV));
	OK(fi_enable(s.ep));
	OK(fi_mr_reg(s.domain, &word, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	introduce(&s);

	OK(fi_inject_write(s.ep, &(uint64_t){7}, 8, s.peer, 0, 1));
	OK(fi_cntr_wait(accesses, 1, TIMEOUT_MS));
	meet();
	EQ(word, 7); // counted means placed
	OK(fi_read(s.ep, &got, 8, NULL, s.peer, 0, 1, NULL));
	while (fi_cntr_read(accesses) < 2)
		continue;
	EQ(got, 7);
	EQ(fi_cntr_wait(accesses, 3, 1), -FI_ETIMEDOUT);
	OK(fi_read(s.ep, &got, 8, NULL, s.peer, 0, 99, CONTEXT(1)));
	EQ(fi_cntr_wait(accesses, 3, TIMEOUT_MS), -FI_EAVAIL);
	FAILS(&s, 1, FI_EKEYREJECTED, "key");
	EQ(fi_cntr_readerr(accesses), 1);

	OK(fi_recv(s.ep, &got, 8, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_trywait(s.fabric, (struct fid *[]){&receives->fid}, 1));
	CHECK(!readable(&receives->fid, 0));
	meet();
	OK(fi_inject(s.ep, &word, 8, s.peer));
	CHECK(readable(&receives->fid, TIMEOUT_MS));
	EQ(fi_cntr_readerr(receives), 0); // which shows the program nothing of the other count
	EQ(fi_trywait(s.fabric, (struct fid *[]){&receives->fid}, 1), -FI_EAGAIN);
	EQ(fi_cntr_read(receives), 1);
	OK(fi_cntr_wait(sends, 1, TIMEOUT_MS));
	EQ(fi_cntr_read(accesses), 2);

	OK(fi_cntr_set(sends, 40));
	OK(fi_cntr_add(sends, 2));
	OK(fi_cntr_seterr(sends, 5));
	OK(fi_cntr_adderr(sends, 1));
	CHECK(fi_cntr_read(sends) == 42 && fi_cntr_readerr(sends) == 6);
	meet();
	EQ(fi_close(&sends->fid), -FI_EBUSY);
	struct fid *all[] = {&s.ep->fid, &mr->fid, &accesses->fid, &sends->fid, &receives->fid};
	for (int i = 0; i < 5; i++)
		OK(fi_close(all[i]));
	s.ep = NULL;
	close_side(&s);
}

TEST(a_descriptor_wakes_a_sleeper)
{
	struct side s = open_rdm(FI_MSG, 0);
	struct fid *cq = &s.cq->fid;
	int fd, got;
	for (int i = 0; i < 200; i++) { // a lost wake-up ends in the timeout
		OK(fi_recv(s.ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
		if (near)
			OK(fi_inject(s.ep, &i, sizeof i, s.peer));
		while (fi_cq_read(s.cq, &(struct fi_cq_tagged_entry){0}, 1) != 1)
			CHECK(fi_trywait(s.fabric, &cq, 1) == -FI_EAGAIN || readable(cq, TIMEOUT_MS));
		EQ(got, i);
		if (!near)
			OK(fi_inject(s.ep, &i, sizeof i, s.peer));
	}
	OK(fi_trywait(s.fabric, &cq, 1));
	CHECK(!readable(cq, 20)); // so an idle program sleeps
	OK(fi_cq_signal(s.cq));
	CHECK(readable(cq, 0));
	EQ(fi_trywait(s.fabric, &cq, 1), -FI_EAGAIN);
	OK(fi_trywait(s.fabric, &cq, 1));
	EQ(fi_trywait(s.fabric, (struct fid *[]){&s.av->fid}, 1), -FI_EINVAL);
	OK(fi_control(cq, FI_GETWAIT, &fd));
	meet();
	close_side(&s);
	EQ(fcntl(fd, F_GETFD), -1);
}

TEST(a_poll_set_names_what_has_news)
{
	struct side s = open_rdm(FI_MSG, 0);
	struct fid_cntr *counter;
	struct fid_poll *set;
	void *news[2];
	OK(fi_cntr_open(s.domain, &(struct fi_cntr_attr){0}, &counter, CONTEXT(5)));
	OK(fi_poll_open(s.domain, &(struct fi_poll_attr){0}, &set));
	OK(fi_poll_add(set, &s.cq->fid, 0));
	OK(fi_poll_add(set, &counter->fid, 0));
	EQ(fi_poll_add(set, &counter->fid, 0), -FI_EINVAL);
	EQ(fi_poll_add(set, &s.eq->fid, 0), -FI_EINVAL);
	EQ(fi_poll(set, news, 2), 0);
	OK(fi_cntr_add(counter, 1));
	CHECK(fi_poll(set, news, 2) == 1 && news[0] == CONTEXT(5));
	EQ(fi_cntr_read(counter), 1);
	OK(fi_cntr_set(counter, 0));
	OK(fi_cntr_add(counter, 1)); // the same value again is news
	CHECK(fi_poll(set, news, 2) == 1 && news[0] == CONTEXT(5));
	EQ(fi_trywait(s.fabric, (struct fid *[]){&counter->fid}, 1), -FI_EAGAIN);
	OK(fi_recv(s.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
	OK(fi_inject(s.ep, NULL, 0, s.peer));
	while (!fi_poll(set, news, 2))
		continue;
	CHECK(news[0] == s.cq->fid.context);
	OK(fi_poll_del(set, &s.cq->fid, 0));
	EQ(fi_poll(set, news, 2), 0);
	DONE(&s, 1);
	OK(fi_close(&set->fid));
	OK(fi_close(&counter->fid));
	meet();
	close_side(&s);
}

TEST(a_poll_set_starves_no_member)
{
	struct side s = open_rdm(FI_MSG, 0);
	struct fid_cntr *counters[3];
	struct fid_poll *set;
	void *news;
	OK(fi_poll_open(s.domain, &(struct fi_poll_attr){0}, &set));
	EQ(fi_poll(set, &news, 1), 0);
	for (int i = 0; i < 3; i++) {
		OK(fi_cntr_open(s.domain, &(struct fi_cntr_attr){0}, &counters[i], CONTEXT(i)));
		OK(fi_poll_add(set, &counters[i]->fid, 0));
	}
	for (int turn = 0; turn < 6; turn++) {
		for (int i = 0; i < 3; i++)
			OK(fi_cntr_add(counters[i], 1));
		CHECK(fi_poll(set, &news, 1) == 1 && news == CONTEXT(turn % 3));
	}
	for (int i = 0; i < 3; i++) {
		OK(fi_cntr_add(counters[2], 1));
		OK(fi_poll_del(set, &counters[i]->fid, 0));
		OK(fi_close(&counters[i]->fid));
		EQ(fi_poll(set, &news, 1), i < 2);
	}
	OK(fi_close(&set->fid));
	meet();
	close_side(&s);
}

TEST(a_program_writes_events)
{
	struct side s;
	static char big[4097];
	char got[8];
	uint32_t kind;
	open_fabric(&s, hints_for(FI_EP_MSG, FI_MSG));
	struct fid *eq = &s.eq->fid;
	OK(fi_trywait(s.fabric, &eq, 1));
	CHECK(!readable(eq, 0));
	EQ(fi_eq_write(s.eq, 77, "hello", 6, 0), 6);
	CHECK(readable(eq, 0));
	EQ(fi_trywait(s.fabric, &eq, 1), -FI_EAGAIN);
	EQ(fi_eq_read(s.eq, &kind, got, 5, 0), -FI_ETOOSMALL);
	EQ(fi_eq_read(s.eq, &kind, got, sizeof got, 0), 6);
	CHECK(kind == 77 && !strcmp(got, "hello"));
	EQ(fi_eq_write(s.eq, 0, big, sizeof big, 0), -FI_EMSGSIZE);
	for (int i = 0; i < 65536; i++)
		EQ(fi_eq_write(s.eq, 0, big, 1, 0), 1);
	EQ(fi_eq_write(s.eq, 0, big, 1, 0), -FI_EAGAIN);
	close_side(&s);
}
