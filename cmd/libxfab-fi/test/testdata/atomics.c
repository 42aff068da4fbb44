// Atomics of every width. The far side owns the memory, unless both do.

#include <pthread.h>

#include "harness.h"

#define ORDERED (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

static struct fid_mr *expose(struct side *s, void *buf, size_t len, uint64_t key)
{
	struct fid_mr *mr;
	OK(fi_mr_reg(s->domain, buf, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0, &mr, NULL));
	return mr;
}

static void fetch(struct side *s, uint64_t offset, enum fi_datatype type, enum fi_op op, void *operand, void *compare, void *old)
{
	if (op >= FI_CSWAP)
		OK(fi_compare_atomic(s->ep, operand, 1, NULL, compare, NULL, old, NULL, s->peer, offset, 1, type, op, CONTEXT(1)));
	else
		OK(fi_fetch_atomic(s->ep, operand, 1, NULL, old, NULL, s->peer, offset, 1, type, op, CONTEXT(1)));
}

// Each operation on values that tell the signs apart, at each place in a word, against
// fi_atomic(3)'s definitions. The word's other bytes, and those after the result, must stay.
#define EVERY_OPERATION(T, type)                                                                   \
	for (int op = FI_MIN, round = 0; op <= FI_MSWAP; op++)                                     \
		for (int i = 0; i < 27; i++) {                                                     \
			T values[] = {0, 101, (T)-77}, word[8 / sizeof(T)], back[8 / sizeof(T)], old[2] = {1, 1}; \
			T v = values[i % 3], x = values[i / 3 % 3], c = values[i / 9];             \
			T want[] = {                                                               \
				[FI_MIN] = x < v ? x : v, [FI_MAX] = x > v ? x : v, [FI_SUM] = v + x, \
				[FI_PROD] = v * x, [FI_LOR] = v || x, [FI_LAND] = v && x, [FI_LXOR] = !v != !x, \
				[FI_BOR] = v | x, [FI_BAND] = v & x, [FI_BXOR] = v ^ x, [FI_ATOMIC_READ] = v, \
				[FI_ATOMIC_WRITE] = x, [FI_CSWAP] = c == v ? x : v, [FI_CSWAP_NE] = c != v ? x : v, \
				[FI_CSWAP_LE] = c <= v ? x : v, [FI_CSWAP_LT] = c < v ? x : v,     \
				[FI_CSWAP_GE] = c >= v ? x : v, [FI_CSWAP_GT] = c > v ? x : v,     \
				[FI_MSWAP] = (x & c) | (v & ~c),                                   \
			};                                                                         \
			size_t place = round++ % (8 / sizeof(T));                                  \
			if (op < FI_CSWAP && i >= 9)                                               \
				break;                                                             \
			fill(word, 8, round);                                                      \
			word[place] = v;                                                           \
			OK(fi_write(s.ep, word, 8, NULL, s.peer, 0, 1, CONTEXT(1)));               \
			DONE(&s, 1);                                                               \
			fetch(&s, place * sizeof(T), type, op, &x, &c, old);                       \
			DONE(&s, 1);                                                               \
			OK(fi_read(s.ep, back, 8, NULL, s.peer, 0, 1, CONTEXT(1)));                \
			DONE(&s, 1);                                                               \
			word[place] = want[op];                                                    \
			if (old[0] != v || old[1] != 1 || memcmp(word, back, 8))                   \
				FAIL(#T ", operation %d, case %d: wrong", op, i);                  \
		}

TEST(every_atomic_at_every_width)
{
	struct side s = open_rdm(EVERYTHING, 0);
	uint64_t memory = 0, two[2] = {0};
	struct fid_mr *mr = expose(&s, &memory, 8, 1);
	meet();
	if (near) {
		EVERY_OPERATION(int8_t, FI_INT8) EVERY_OPERATION(uint8_t, FI_UINT8)
		EVERY_OPERATION(int16_t, FI_INT16) EVERY_OPERATION(uint16_t, FI_UINT16)
		EVERY_OPERATION(int32_t, FI_INT32) EVERY_OPERATION(uint32_t, FI_UINT32)
		EVERY_OPERATION(int64_t, FI_INT64) EVERY_OPERATION(uint64_t, FI_UINT64)
	}
	struct fi_atomic_attr attr;
	OK(fi_query_atomic(s.domain, FI_INT16, FI_BXOR, &attr, FI_FETCH_ATOMIC));
	CHECK(attr.count == 1 && attr.size == 2);
	EQ(fi_atomicvalid(s.ep, FI_UINT32, FI_ATOMIC_READ, &attr.count), -FI_EOPNOTSUPP);
	EQ(fi_fetch_atomicvalid(s.ep, FI_UINT32, FI_CSWAP, &attr.count), -FI_EOPNOTSUPP);
	EQ(fi_compare_atomicvalid(s.ep, FI_UINT32, FI_SUM, &attr.count), -FI_EOPNOTSUPP);
	EQ(fi_atomic(s.ep, two, 1, NULL, s.peer, 0, 1, FI_DOUBLE, FI_SUM, NULL), -FI_EOPNOTSUPP);
	EQ(fi_atomic(s.ep, two, 2, NULL, s.peer, 0, 1, FI_UINT64, FI_SUM, NULL), -FI_EMSGSIZE);
	meet();
	OK(fi_close(&mr->fid));
	close_side(&s);
}

TEST(atomics_at_the_edges_of_a_region)
{
	struct side s = open_rdm(EVERYTHING, 0);
	_Alignas(8) unsigned char memory[24], old[8];
	for (size_t start = 1; start < 8; start += 3)
		for (size_t len = 1; len < 16; len += 5) {
			memset(memory, 0xff, sizeof memory);
			struct fid_mr *mr = expose(&s, memory + start, len, 1);
			meet();
			for (size_t i = 0; near && i < len; i++) {
				fetch(&s, i, FI_UINT8, FI_SUM, &(uint8_t){2}, NULL, old);
				DONE(&s, 1);
				EQ(old[0], 0xff);
			}
			if (near) {
				fetch(&s, -1, FI_UINT8, FI_ATOMIC_WRITE, old, NULL, old);
				FAILS(&s, 1, FI_EINVAL, "outside");
				fetch(&s, len - 1, FI_UINT16, FI_ATOMIC_READ, NULL, NULL, old);
				FAILS(&s, 1, FI_EINVAL, "outside");
			}
			meet();
			for (size_t i = 0; !near && i < sizeof memory; i++)
				EQ(memory[i], i >= start && i < start + len ? 1 : 0xff);
			OK(fi_close(&mr->fid));
		}
	close_side(&s);
}

enum { ADDS = 500 };
static uint64_t contended;

static void *add_locally(void *unused)
{
	for (int i = 0; i < ADDS; i++, usleep(1))
		__atomic_fetch_add(&contended, 1, __ATOMIC_SEQ_CST);
	return NULL;
}

// The near side, the far side and a thread of the far side all add to one word.
TEST(narrow_atomics_lose_nothing_to_wide_ones)
{
	struct side s = open_rdm(EVERYTHING, 0);
	struct fid_mr *mr = expose(&s, &contended, 8, 1);
	struct sockaddr_in6 self;
	pthread_t thread;
	OK(fi_getname(&s.ep->fid, &self, &(size_t){sizeof self}));
	if (!near)
		EQ(fi_av_insert(s.av, &self, 1, &s.peer, 0, NULL), 1);
	meet();
	OK(pthread_create(&thread, NULL, add_locally, NULL));
	for (int i = 0; i < ADDS; i++) {
		OK(fi_atomic(s.ep, &(uint64_t){1}, 1, NULL, s.peer, 0, 1, FI_UINT64, FI_SUM, CONTEXT(1)));
		OK(fi_atomic(s.ep, &(uint32_t){1}, 1, NULL, s.peer, 0, 1, FI_UINT32, FI_SUM, CONTEXT(1)));
		OK(fi_atomic(s.ep, &(uint16_t){1}, 1, NULL, s.peer, 4, 1, FI_UINT16, FI_SUM, CONTEXT(1)));
		for (int j = 0; j < 3; j++)
			DONE(&s, 1);
	}
	OK(pthread_join(thread, NULL));
	meet();
	if (!near)
		EQ(contended, (2ULL * ADDS << 32) + 5 * ADDS);
	OK(fi_close(&mr->fid));
	close_side(&s);
}

// The second round's first access is refused and repeated, as its key has been reused.
TEST(ordered_atomics_take_effect_in_order)
{
	enum { COUNT = 50 };
	struct fi_info *hints = hints_for(FI_EP_RDM, EVERYTHING);
	hints->tx_attr->msg_order = ORDERED;
	struct side s = open_with(hints);
	for (int round = 0; round < 2; round++) {
		uint64_t memory = 0, operands[COUNT], old[COUNT];
		struct fid_mr *mr = expose(&s, &memory, 8, 1);
		meet();
		for (int i = 0; i < COUNT; i++) {
			operands[i] = i % 3 == 2 ? i + 1 : 1;
			fetch(&s, 0, FI_UINT64, i % 3 == 2 ? FI_ATOMIC_WRITE : FI_SUM, &operands[i], NULL, &old[i]);
		}
		for (int i = 0; i < COUNT; i++)
			DONE(&s, 1);
		for (int i = 0; i < COUNT; i++)
			EQ(old[i], i);
		meet();
		OK(fi_close(&mr->fid));
	}
	close_side(&s);
}

TEST(a_send_vouches_for_a_narrow_atomic)
{
	struct side s = open_rdm(EVERYTHING, FI_MR_PROV_KEY);
	uint32_t memory = 7, got = 0;
	struct fid_mr *mr = expose(&s, &memory, 4, 0), *closed = expose(&s, &got, 4, 0);
	uint64_t keys[] = {fi_mr_key(mr), fi_mr_key(closed)};
	swap(keys, sizeof keys);
	OK(fi_read(s.ep, &(uint32_t){0}, 4, NULL, s.peer, 0, keys[1], CONTEXT(1))); // learns the key
	DONE(&s, 1);
	meet();
	OK(fi_close(&closed->fid));
	meet();
	if (near) {
		OK(fi_inject_atomic(s.ep, &(uint32_t){1}, 1, s.peer, 0, keys[1], FI_UINT32, FI_BXOR));
		OK(fi_send(s.ep, &got, 4, NULL, s.peer, CONTEXT(2)));
		FAILS(&s, 0, FI_EKEYREJECTED, "no region");
		FAILS(&s, 2, FI_ECANCELED, "earlier write or atomic");
	}
	for (uint32_t i = 1; i <= 20; i++, meet()) {
		if (near) {
			OK(fi_inject_atomic(s.ep, &i, 1, s.peer, 0, keys[0], FI_UINT32, FI_ATOMIC_WRITE));
			OK(fi_send(s.ep, &i, 4, NULL, s.peer, CONTEXT(3)));
		} else {
			OK(fi_recv(s.ep, &got, 4, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
		}
		DONE(&s, 3);
		if (!near) // the new value spoils the near side's guess
			CHECK(got == i && __atomic_exchange_n(&memory, 1000 + i, __ATOMIC_SEQ_CST) == i);
	}
	OK(fi_close(&mr->fid));
	close_side(&s);
}

// The atomic's first guess is wrong, and in the second round so is the key that the
// near side remembers. Progress is automatic, so that side makes no further call.
TEST(accesses_are_repeated_without_polling)
{
	struct side s = open_rdm(EVERYTHING, 0);
	for (int round = 0; round < 2; round++) {
		uint32_t memory = 7;
		struct fid_mr *mr = expose(&s, &memory, 4, 1);
		meet();
		if (near && round == 0)
			OK(fi_inject_atomic(s.ep, &(uint32_t){9}, 1, s.peer, 0, 1, FI_UINT32, FI_ATOMIC_WRITE));
		else if (near)
			OK(fi_inject_write(s.ep, &(uint32_t){9}, 4, s.peer, 0, 1));
		for (int ms = 0; !near && __atomic_load_n(&memory, __ATOMIC_SEQ_CST) != 9; ms++, usleep(1000))
			CHECK(ms < TIMEOUT_MS);
		meet();
		OK(fi_close(&mr->fid));
	}
	close_side(&s);
}

// The first guess is wrong, and only a poll would repeat it. Its answer has come by the time of the cancel.
TEST(a_cancelled_atomic_is_not_repeated)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, EVERYTHING);
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	struct side s = open_with(hints);
	uint32_t memory = 7, old;
	struct fid_mr *mr = expose(&s, &memory, 4, 1);
	meet();
	OK(fi_read(s.ep, &old, 4, NULL, s.peer, 0, 1, CONTEXT(1))); // learns the key
	while (fi_cq_read(s.cq, &(struct fi_cq_tagged_entry){0}, 1) == -FI_EAGAIN)
		continue; // a blocking read's poller may outlast it
	fetch(&s, 0, FI_UINT32, FI_ATOMIC_WRITE, &(uint32_t){9}, NULL, &old);
	usleep(50000);
	OK(fi_cancel(&s.ep->fid, CONTEXT(1)));
	FAILS(&s, 1, FI_ECANCELED, "");
	meet();
	EQ(memory, 7);
	OK(fi_close(&mr->fid));
	close_side(&s);
}
