// Two processes, on two hosts, run each test together: the near side and the far
// side. They keep in step over a socket that is their standard input.

#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#define VERSION fi_version() // the newest that the loaded library has
#define TIMEOUT_MS 30000
#define EVERYTHING (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define CONTEXT(n) ((void *)(uintptr_t)(n))

#define FAIL(...) (printf("%s:%d: ", __FILE__, __LINE__), printf(__VA_ARGS__), puts(""), exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))
#define EQ(call, want)                                                                             \
	do {                                                                                       \
		long long got_ = (call), want_ = (want);                                           \
		if (got_ != want_)                                                                 \
			FAIL("%s = %lld, want %s = %lld", #call, got_, #want, want_);              \
	} while (0)
#define OK(call) EQ(call, 0)

// TEST(name) { ... } defines a test and lists it.
#define TEST(name)                                                                                 \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void list_##name(void) { list_test(#name, name); }     \
	static void name(void)
void list_test(const char *name, void (*run)(void));

extern bool near;

// A side is an endpoint and all that it needs.
struct side {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	struct fid_cq *cq;
	struct fid_av *av;
	struct fid_ep *ep;
	fi_addr_t peer;
};

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps);
void open_fabric(struct side *s, struct fi_info *hints); // frees hints
void open_endpoint(struct side *s, struct fi_info *info, uint64_t bind_flags);
void introduce(struct side *s);
struct side open_with(struct fi_info *hints); // all three of the above
struct side open_rdm(uint64_t caps, int mr_mode);
void close_side(struct side *s);

void swap(void *value, size_t size); // trades a value with the other side
void meet(void);                     // waits for the other side

// Each of these waits for the next completion, and fails unless it is as described.
#define DONE(s, context) done_at(s, CONTEXT(context), NULL, __FILE__, __LINE__)
#define DONE_FROM(s, context, from) done_at(s, CONTEXT(context), from, __FILE__, __LINE__)
#define FAILS(s, context, err, words) fails_at(s, CONTEXT(context), err, words, __FILE__, __LINE__)
struct fi_cq_tagged_entry done_at(struct side *s, void *context, fi_addr_t *from, const char *file, int line);
struct fi_cq_err_entry fails_at(struct side *s, void *context, int err, const char *words, const char *file, int line);
#define NOTHING(s) EQ(fi_cq_sread((s)->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 50), -FI_EAGAIN)

void fill(void *buf, size_t len, unsigned seed);
bool filled(const void *buf, size_t len, unsigned seed);
