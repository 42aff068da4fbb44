// RMA and atomics. The far side owns the memory, and calls nothing while it is used.

#include "harness.h"

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_mr *expose(struct side *s, void *buf, size_t len, uint64_t access, uint64_t key)
{
	struct fid_mr *mr;
	OK(fi_mr_reg(s->domain, buf, len, access, 0, key, 0, &mr, NULL));
	return mr;
}

static uint64_t their(uint64_t mine)
{
	swap(&mine, sizeof mine);
	return mine;
}

static void read_and_write(int mr_mode, bool by_address)
{
	enum { SIZE = 3 << 20 };
	struct side s = open_rdm(EVERYTHING, mr_mode);
	char *mine = calloc(1, SIZE), *back = calloc(1, SIZE);
	struct fid_mr *mr = expose(&s, mine, SIZE, REMOTE, 42);
	CHECK((fi_mr_key(mr) == 42) == !mr_mode);
	uint64_t key = their(fi_mr_key(mr)), base = their(by_address ? (uintptr_t)mine : 0);
	for (size_t len = 0; near && len < SIZE; len = len * 5 + 1) {
		fill(mine, len, len);
		OK(fi_write(s.ep, mine, len, NULL, s.peer, base + SIZE - len, key, CONTEXT(1)));
		EQ(DONE(&s, 1).flags, FI_RMA | FI_WRITE);
		OK(fi_read(s.ep, back, len, NULL, s.peer, base + SIZE - len, key, CONTEXT(2)));
		EQ(DONE(&s, 2).flags, FI_RMA | FI_READ);
		CHECK(filled(back, len, len));
	}
	size_t last = 2441406; // the longest above
	meet();
	CHECK(near || filled(mine + SIZE - last, last, last));
	OK(fi_close(&mr->fid));
	close_side(&s);
}

TEST(rma_with_requested_keys) { read_and_write(0, false); }
TEST(rma_with_provider_keys) { read_and_write(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED, false); }
TEST(rma_with_basic_registration) { read_and_write(1 /* FI_MR_BASIC */, true); }

TEST(a_send_follows_a_write_and_its_data)
{
	enum { SIZE = 1 << 20, NOTICES = 20 };
	struct side s = open_rdm(EVERYTHING | FI_FENCE, FI_MR_PROV_KEY);
	static char buf[SIZE];
	struct fid_mr *mr = expose(&s, buf, SIZE, FI_REMOTE_WRITE, 0);
	uint64_t key = their(fi_mr_key(mr));
	CHECK(s.info->tx_attr->msg_order & FI_ORDER_SAW);
	if (near) {
		fill(buf, SIZE, 3);
		OK(fi_write(s.ep, buf, SIZE, NULL, s.peer, 0, key, CONTEXT(1)));
		OK(fi_inject(s.ep, NULL, 0, s.peer));
		DONE(&s, 1);
		meet();
		for (char i = 0; i < NOTICES; i++)
			OK(fi_inject_writedata(s.ep, &i, 1, 100 + i, s.peer, i, key));
	} else {
		OK(fi_recv(s.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
		DONE(&s, 1);
		CHECK(filled(buf, SIZE, 3));
		meet();
		for (int i = 0; i < NOTICES; i++) {
			struct fi_cq_tagged_entry e = DONE(&s, 0);
			EQ(e.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
			CHECK(e.data == 100 + i && e.len == 1 && buf[i] == i);
		}
	}
	meet();
	OK(fi_close(&mr->fid));
	close_side(&s);
}

TEST(a_bad_access_fails_alone)
{
	struct side s = open_rdm(EVERYTHING, 0);
	uint64_t words[4] = {7, 7, 7, 7}, word = 1, old;
	struct fid_mr *twin, *mrs[] = {
		expose(&s, words, 16, REMOTE, 1),
		expose(&s, words + 2, 8, FI_REMOTE_READ, 2),
		expose(&s, words + 3, 8, FI_SEND | FI_RECV, 3),
	};
	EQ(fi_mr_reg(s.domain, words, 8, REMOTE, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
	EQ(fi_mr_reg(s.domain, NULL, 8, REMOTE, 0, 9, 0, &twin, NULL), -FI_EINVAL);
	meet();
	for (int twice = 0; near && twice < 2; twice++) {
		for (uint64_t key = 0; key < 9; key += 3) {
			OK(fi_write(s.ep, &word, 8, NULL, s.peer, 0, key, CONTEXT(1)));
			FAILS(&s, 1, FI_EKEYREJECTED, "no region");
		}
		OK(fi_write(s.ep, &word, 8, NULL, s.peer, 0, 2, CONTEXT(2)));
		FAILS(&s, 2, FI_EACCES, "write");
		OK(fi_fetch_atomic(s.ep, &word, 1, NULL, &old, NULL, s.peer, 0, 2, FI_UINT64, FI_SUM, CONTEXT(3)));
		FAILS(&s, 3, FI_EACCES, "fetch-add");
		OK(fi_write(s.ep, &word, 8, NULL, s.peer, 9, 1, CONTEXT(4)));
		FAILS(&s, 4, FI_EINVAL, "write");
		OK(fi_read(s.ep, &old, 8, NULL, s.peer, -4, 1, CONTEXT(5)));
		FAILS(&s, 5, FI_EINVAL, "read");
		OK(fi_fetch_atomic(s.ep, &word, 1, NULL, &old, NULL, s.peer, 4, 1, FI_UINT64, FI_SUM, CONTEXT(6)));
		FAILS(&s, 6, FI_EINVAL, "not aligned");
		OK(fi_inject_write(s.ep, &word, 8, s.peer, 0, 77));
		FAILS(&s, 0, FI_EKEYREJECTED, "no region");
		OK(fi_read(s.ep, &old, 8, NULL, s.peer, 0, 2, CONTEXT(7)));
		DONE(&s, 7);
		EQ(old, 7);
	}
	meet();
	CHECK(words[0] == 7 && words[1] == 7 && words[2] == 7 && words[3] == 7);
	for (int i = 0; i < 3; i++)
		OK(fi_close(&mrs[i]->fid));
	close_side(&s);
}

TEST(a_key_is_closed_and_reused)
{
	struct side s = open_rdm(EVERYTHING, 0);
	uint64_t words[3] = {0}, word;
	for (word = 1; word <= 3; word++) {
		// Each region is longer than the last, and is written at its end.
		struct fid_mr *mr = expose(&s, words, word * 8, REMOTE, 5);
		meet();
		OK(fi_write(s.ep, &word, 8, NULL, s.peer, (word - 1) * 8, 5, CONTEXT(1)));
		DONE(&s, 1);
		meet();
		OK(fi_close(&mr->fid));
	}
	meet();
	OK(fi_write(s.ep, &word, 8, NULL, s.peer, 0, 5, CONTEXT(2)));
	FAILS(&s, 2, FI_EKEYREJECTED, "closed");
	meet();
	CHECK(words[0] == 1 && words[1] == 2 && words[2] == 3);
	close_side(&s);
}

TEST(every_region_up_to_the_limit)
{
	struct side s = open_rdm(EVERYTHING, 0);
	size_t count = s.info->domain_attr->mr_cnt;
	uint64_t *words = calloc(count, 8), word;
	struct fid_mr **mrs = calloc(count + 1, sizeof *mrs);
	for (size_t i = 0; i < count; i++) {
		words[i] = i;
		mrs[i] = expose(&s, &words[i], 8, FI_REMOTE_READ, i << 12);
	}
	EQ(fi_mr_reg(s.domain, words, 8, FI_REMOTE_READ, 0, 1, 0, &mrs[count], NULL), -FI_ENOSPC);
	meet();
	for (size_t i = 0; i < count; i += 331) {
		OK(fi_read(s.ep, &word, 8, NULL, s.peer, 0, i << 12, CONTEXT(1)));
		DONE(&s, 1);
		EQ(word, i);
	}
	meet();
	while (count--)
		OK(fi_close(&mrs[count]->fid));
	close_side(&s);
}

TEST(an_endpoint_without_rma_serves_none)
{
	struct side s = open_rdm(near ? EVERYTHING : FI_MSG, 0);
	uint64_t word = 0;
	struct fid_mr *mr = expose(&s, &word, 8, REMOTE, 1);
	meet();
	if (near) {
		OK(fi_read(s.ep, &word, 8, NULL, s.peer, 0, 1, CONTEXT(1)));
		FAILS(&s, 1, FI_EOPNOTSUPP, "serves no RMA");
	}
	meet();
	OK(fi_close(&mr->fid));
	close_side(&s);
}

TEST(atomics)
{
	enum { ADDS = 200 };
	struct side s = open_rdm(EVERYTHING, 0);
	uint64_t words[2] = {0, 10}, one = 1, old[ADDS], sum = 0, result;
	struct fid_mr *mr = expose(&s, words, sizeof words, REMOTE, 1);
	meet();
	for (int i = 0; i < ADDS; i++)
		OK(fi_fetch_atomic(s.ep, &one, 1, NULL, &old[i], NULL, s.peer, 0, 1, FI_UINT64, FI_SUM, CONTEXT(1)));
	for (int i = 0; i < ADDS; i++)
		EQ(DONE(&s, 1).flags, FI_ATOMIC | FI_READ);
	for (int i = 0; i < ADDS; i++)
		sum += old[i];
	EQ(sum, ADDS * (ADDS - 1) / 2);

	for (uint64_t expect = 9; expect <= 10; expect++) {
		OK(fi_compare_atomic(s.ep, &(uint64_t){20}, 1, NULL, &expect, NULL, &result, NULL, s.peer, 8, 1, FI_UINT64,
				     FI_CSWAP, CONTEXT(2)));
		DONE(&s, 2);
		EQ(result, 10);
	}
	OK(fi_atomic(s.ep, &(int64_t){-5}, 1, NULL, s.peer, 8, 1, FI_INT64, FI_SUM, CONTEXT(3)));
	EQ(DONE(&s, 3).flags, FI_ATOMIC | FI_WRITE);
	struct fi_msg_atomic read = {
		.addr = s.peer, .rma_iov = &(struct fi_rma_ioc){8, 1, 1}, .rma_iov_count = 1,
		.datatype = FI_UINT64, .op = FI_ATOMIC_READ, .context = CONTEXT(4),
	};
	OK(fi_fetch_atomicmsg(s.ep, &read, &(struct fi_ioc){&result, 1}, NULL, 1, 0));
	DONE(&s, 4);
	EQ(result, 15);

	meet();
	CHECK(words[0] == ADDS && words[1] == 15);
	OK(fi_close(&mr->fid));
	close_side(&s);
}

// The first write under the reused key is refused and repeated, which what follows it must not notice.
TEST(messages_follow_a_write_with_a_reused_key)
{
	struct side s = open_rdm(EVERYTHING, 0);
	uint64_t words[2], got[2];
	for (uint64_t round = 1; round <= 2; round++) {
		struct fid_mr *mr = expose(&s, words, sizeof words, REMOTE, 5);
		meet();
		if (near) {
			OK(fi_write(s.ep, &round, 8, NULL, s.peer, 0, 5, CONTEXT(1)));
			OK(fi_send(s.ep, &round, 8, NULL, s.peer, CONTEXT(1)));
			OK(fi_writedata(s.ep, &round, 8, NULL, 9, s.peer, 8, 5, CONTEXT(1)));
			OK(fi_inject(s.ep, &(uint64_t){10 * round}, 8, s.peer));
			for (int i = 0; i < 3; i++)
				DONE(&s, 1);
		} else {
			for (int i = 0; i < 2; i++)
				OK(fi_recv(s.ep, &got[i], 8, NULL, FI_ADDR_UNSPEC, CONTEXT(0)));
			for (int i = 0; i < 3; i++)
				DONE(&s, 0);
			CHECK(got[0] == round && got[1] == 10 * round);
		}
		meet();
		CHECK(near || (words[0] == round && words[1] == round));
		OK(fi_close(&mr->fid));
	}
	close_side(&s);
}

// With FI_ORDER_SAW a send vouches for the writes before it.
TEST(no_send_follows_a_failed_write)
{
	struct side s = open_rdm(EVERYTHING, FI_MR_PROV_KEY);
	uint64_t word = 0, first = 1, second = 2;
	struct fid_mr *mr = expose(&s, &word, 8, REMOTE, 0);
	uint64_t key = their(fi_mr_key(mr));
	for (int wrong_key = 0; near && wrong_key < 2; wrong_key++) {
		int err = wrong_key ? FI_EKEYREJECTED : FI_EINVAL;
		OK(fi_write(s.ep, &first, 8, NULL, s.peer, wrong_key ? 0 : 8, key + wrong_key, CONTEXT(1)));
		OK(fi_send(s.ep, &first, 8, NULL, s.peer, CONTEXT(2)));
		for (int i = 0; i < 2; i++) { // completions have no order
			struct fi_cq_err_entry e = {0};
			EQ(fi_cq_sread(s.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, TIMEOUT_MS), -FI_EAVAIL);
			EQ(fi_cq_readerr(s.cq, &e, 0), 1);
			EQ(e.err, e.op_context == CONTEXT(1) ? err : FI_ECANCELED);
		}
	}
	if (near)
		OK(fi_send(s.ep, &second, 8, NULL, s.peer, CONTEXT(3)));
	else
		OK(fi_recv(s.ep, &word, 8, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
	DONE(&s, 3);
	CHECK(near || word == second);
	meet();
	OK(fi_close(&mr->fid));
	close_side(&s);
}
