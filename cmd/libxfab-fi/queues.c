//go:build provider

// Completion queues, event queues, counters and poll sets, each passed on to queues.go.

#include <time.h>

#include "_cgo_export.h"

static bool can_wait_on(enum fi_wait_obj wait)
{
	return wait == FI_WAIT_NONE || wait == FI_WAIT_UNSPEC || wait == FI_WAIT_YIELD || wait == FI_WAIT_FD;
}

static bool is_waitable(const struct fid *fid)
{
	return fid && fid->ops == &xfab_object_ops &&
	       (fid->fclass == FI_CLASS_CQ || fid->fclass == FI_CLASS_EQ || fid->fclass == FI_CLASS_CNTR);
}

// Each has a descriptor to give, whichever wait object it was opened with.
int xfab_get_wait(struct fid *fid, int command, void *arg)
{
	if (!is_waitable(fid) || !arg)
		return -FI_EINVAL;
	if (command == FI_GETWAIT)
		return GO(xfabWaitFD(HANDLE(fid), arg));
	*(enum fi_wait_obj *)arg = FI_WAIT_FD;
	return 0;
}

int xfab_trywait(struct fid_fabric *fabric, struct fid **fids, int count)
{
	int err = 0;
	for (int i = 0; i < count && !err; i++)
		err = fids && is_waitable(fids[i]) ? GO(xfabTryWait(HANDLE(fids[i]))) : -FI_EINVAL;
	return err;
}

// Completion queues.

static ssize_t cq_sreadfrom(struct fid_cq *cq, void *buf, size_t count, fi_addr_t *from, const void *cond, int timeout)
{
	return GO(xfabReadCQ(HANDLE(cq), buf, count, from, timeout));
}

static ssize_t cq_sread(struct fid_cq *cq, void *buf, size_t count, const void *cond, int timeout)
{
	return cq_sreadfrom(cq, buf, count, NULL, cond, timeout);
}

static uint64_t nanoseconds(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000ULL + t.tv_nsec;
}

// MPI reads until the queue is empty before it acts on what it read. A read that comes
// straight after one that emptied the queue is therefore spared the call into Go.
static ssize_t cq_readfrom(struct fid_cq *cq, void *buf, size_t count, fi_addr_t *from)
{
	enum { STRAIGHT_AFTER_NS = 500 };
	uint64_t *drained_at = &OBJECT(cq)->drained_at, then = __atomic_load_n(drained_at, __ATOMIC_RELAXED);
	if (then) {
		__atomic_store_n(drained_at, 0, __ATOMIC_RELAXED);
		if (nanoseconds() - then < STRAIGHT_AFTER_NS)
			return -FI_EAGAIN;
	}
	ssize_t n = cq_sreadfrom(cq, buf, count, from, NULL, 0);
	if (n > 0 && (size_t)n < count)
		__atomic_store_n(drained_at, nanoseconds(), __ATOMIC_RELAXED);
	return n;
}

static ssize_t cq_read(struct fid_cq *cq, void *buf, size_t count) { return cq_readfrom(cq, buf, count, NULL); }

// Before version 1.5 an error entry ended with err_data.
static bool has_err_data_size(void *queue) { return FI_VERSION_GE(OBJECT(queue)->api_version, FI_VERSION(1, 5)); }

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
	return entry ? GO(xfabReadCQError(HANDLE(cq), entry, has_err_data_size(cq))) : -FI_EINVAL;
}

static int cq_signal(struct fid_cq *cq) { return GO(xfabSignal(HANDLE(cq))); }

static const char *cq_strerror(struct fid_cq *cq, int number, const void *data, char *buf, size_t len)
{
	return xfab_recall(number, buf, len);
}

static struct fi_ops_cq cq_ops = {
	.size = sizeof cq_ops, .read = cq_read, .readfrom = cq_readfrom, .readerr = cq_readerr, .sread = cq_sread,
	.sreadfrom = cq_sreadfrom, .signal = cq_signal, .strerror = cq_strerror,
};

int xfab_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context)
{
	static const size_t entry_sizes[] = {
		[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	if (!attr)
		return -FI_EINVAL;
	if (attr->format > FI_CQ_FORMAT_TAGGED || !can_wait_on(attr->wait_obj) || attr->flags & ~FI_AFFINITY)
		return -FI_ENOSYS;
	OPEN(FI_CLASS_CQ, xfabOpenCQ(o, HANDLE(domain), entry_sizes[attr->format]));
	if (attr->format == FI_CQ_FORMAT_UNSPEC)
		attr->format = FI_CQ_FORMAT_CONTEXT;
	o->api_version = OBJECT(domain)->api_version;
	o->cq.ops = &cq_ops;
	*cq = &o->cq;
	return 0;
}

// Event queues.

static ssize_t eq_sread(struct fid_eq *eq, uint32_t *event, void *buf, size_t len, int timeout, uint64_t flags)
{
	if (flags & ~FI_PEEK)
		return -FI_EBADFLAGS;
	return event && buf ? GO(xfabReadEQ(HANDLE(eq), event, buf, len, timeout, flags & FI_PEEK)) : -FI_EINVAL;
}

static ssize_t eq_read(struct fid_eq *eq, uint32_t *event, void *buf, size_t len, uint64_t flags)
{
	return eq_sread(eq, event, buf, len, 0, flags);
}

static ssize_t eq_readerr(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags)
{
	return entry ? GO(xfabReadEQError(HANDLE(eq), entry, has_err_data_size(eq))) : -FI_EINVAL;
}

static ssize_t eq_write(struct fid_eq *eq, uint32_t event, const void *buf, size_t len, uint64_t flags)
{
	if (flags)
		return -FI_EBADFLAGS;
	return buf ? GO(xfabWriteEQ(HANDLE(eq), event, (void *)buf, len)) : -FI_EINVAL;
}

static const char *eq_strerror(struct fid_eq *eq, int number, const void *data, char *buf, size_t len)
{
	return xfab_recall(number, buf, len);
}

static struct fi_ops_eq eq_ops = {
	.size = sizeof eq_ops, .read = eq_read, .readerr = eq_readerr, .write = eq_write, .sread = eq_sread,
	.strerror = eq_strerror,
};

int xfab_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context)
{
	if (!attr)
		return -FI_EINVAL;
	if (!can_wait_on(attr->wait_obj) || attr->flags & ~(FI_AFFINITY | FI_WRITE))
		return -FI_ENOSYS;
	OPEN(FI_CLASS_EQ, xfabOpenEQ(o, HANDLE(fabric)));
	o->api_version = fabric->api_version;
	o->eq.ops = &eq_ops;
	*eq = &o->eq;
	return 0;
}

// Counters.

static uint64_t cntr_read(struct fid_cntr *cntr) { return GO(xfabReadCounter(HANDLE(cntr), false)); }
static uint64_t cntr_readerr(struct fid_cntr *cntr) { return GO(xfabReadCounter(HANDLE(cntr), true)); }
static int cntr_add(struct fid_cntr *cntr, uint64_t n) { return GO(xfabCount(HANDLE(cntr), false, n, false)); }
static int cntr_adderr(struct fid_cntr *cntr, uint64_t n) { return GO(xfabCount(HANDLE(cntr), true, n, false)); }
static int cntr_set(struct fid_cntr *cntr, uint64_t n) { return GO(xfabCount(HANDLE(cntr), false, n, true)); }
static int cntr_seterr(struct fid_cntr *cntr, uint64_t n) { return GO(xfabCount(HANDLE(cntr), true, n, true)); }

static int cntr_wait(struct fid_cntr *cntr, uint64_t threshold, int timeout)
{
	return GO(xfabWaitCounter(HANDLE(cntr), threshold, timeout));
}

static struct fi_ops_cntr cntr_ops = {
	.size = sizeof cntr_ops, .read = cntr_read, .readerr = cntr_readerr, .add = cntr_add, .adderr = cntr_adderr,
	.set = cntr_set, .seterr = cntr_seterr, .wait = cntr_wait,
};

int xfab_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **cntr, void *context)
{
	if (!attr)
		return -FI_EINVAL;
	if (attr->events != FI_CNTR_EVENTS_COMP || !can_wait_on(attr->wait_obj) || attr->flags)
		return -FI_ENOSYS;
	OPEN(FI_CLASS_CNTR, xfabOpenCounter(o, HANDLE(domain)));
	o->cntr.ops = &cntr_ops;
	*cntr = &o->cntr;
	return 0;
}

// Poll sets.

static int poll_members(struct fid_poll *set, void **contexts, int count)
{
	return contexts && count >= 0 ? GO(xfabPoll(HANDLE(set), (uintptr_t *)contexts, count)) : -FI_EINVAL;
}

static int poll_add(struct fid_poll *set, struct fid *fid, uint64_t flags)
{
	return is_waitable(fid) ? GO(xfabPollAdd(HANDLE(set), HANDLE(fid), (uintptr_t)fid->context)) : -FI_EINVAL;
}

static int poll_del(struct fid_poll *set, struct fid *fid, uint64_t flags)
{
	return is_waitable(fid) ? GO(xfabPollRemove(HANDLE(set), HANDLE(fid))) : -FI_EINVAL;
}

static struct fi_ops_poll poll_ops = {
	.size = sizeof poll_ops, .poll = poll_members, .poll_add = poll_add, .poll_del = poll_del,
};

int xfab_poll_open(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **set)
{
	void *context = NULL;
	OPEN(FI_CLASS_POLL, xfabOpenPollSet(o, HANDLE(domain)));
	o->poll.ops = &poll_ops;
	*set = &o->poll;
	return 0;
}
