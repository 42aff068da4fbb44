// Operations. Messages go at once, and so overtake accesses.

#include "strict.h"

static ssize_t ep_sendmsg(struct fid_ep *ep, const struct fi_msg *msg, uint64_t flags)
{
	struct world *w = WORLD(ep, ep);
	RULE(msg->iov_count == 1 && !(flags & ~SEND_FLAGS), "a send has one buffer, and flags that gni heeds");
	RULE(!(flags & FI_INJECT) || msg->msg_iov->iov_len <= INJECT, "inject is at most 64 bytes");
	check_local(w, msg->msg_iov->iov_base, msg->msg_iov->iov_len, msg->desc ? *msg->desc : NULL);
	struct fi_msg real = *msg;
	real.addr = lookup(w, msg->addr), real.desc = NULL;
	if (!shares_cookie(w, msg->addr)) { // it waits for a connection that never comes
		if (w->unsents == QUEUE)
			return -FI_EAGAIN;
		w->unsent[w->unsents++] = msg->context;
		return 0;
	}
	RULE(w->is != efa || msg->msg_iov->iov_len <= EFA_PACKET, "a message is one packet, since efa loses the receive of half a one");
	// While the file $STRICT_STALL exists, sends wait for a receiver that is never ready.
	const char *stall = getenv("STRICT_STALL");
	if (stall && !access(stall, F_OK) && w->sending < QUEUE) {
		w->sending++, w->peers[msg->addr - FIRST_PEER].stuck++;
		return 0;
	}
	ssize_t err = w->sending < QUEUE ? fi_sendmsg(w->real_ep, &real, flags) : -FI_EAGAIN;
	w->sending += !err;
	return err;
}

static ssize_t ep_recv(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t from, void *context)
{
	struct world *w = WORLD(ep, ep);
	RULE(w->receiving < QUEUE, "the receive queue holds 500");
	check_local(w, buf, len, desc);
	ssize_t err = fi_recv(w->real_ep, buf, len, NULL, FI_ADDR_UNSPEC, context);
	if (!err)
		w->receives[w->receiving++] = context;
	return err;
}

static bool end_receive(struct world *w, void *context)
{
	for (int i = 0; i < w->receiving; i++)
		if (w->receives[i] == context) {
			w->receives[i] = w->receives[--w->receiving];
			return true;
		}
	return false;
}

// As gnix_ep_cancel, this finds only what has not begun, and ends that at once.
static ssize_t ep_cancel(struct fid *fid, void *context)
{
	struct world *w = WORLD(fid, ep.fid);
	for (int i = 0; i < w->holds; i++)
		if (w->held[i].op_context == context)
			return -FI_ENOENT;
	if (end_receive(w, context))
		return fi_cancel(&w->real_ep->fid, context);
	for (int i = 0; i < w->delays; i++)
		if (w->delayed[i].context == context) {
			w->delayed[i] = w->delayed[--w->delays];
			w->sending--;
			w->cancelled[w->cancels++] = context;
			return 0;
		}
	for (int i = 0; i < w->unsents; i++)
		if (w->unsent[i] == context) {
			w->unsent[i] = w->unsent[--w->unsents];
			w->cancelled[w->cancels++] = context;
			return 0;
		}
	return -FI_ENOENT;
}

static ssize_t delay(struct fid_ep *ep, struct access a, void *desc)
{
	struct world *w = WORLD(ep, ep);
	RULE(a.key != FI_KEY_NOTAVAIL, "a key is read after its memory is enabled");
	RULE(a.kind != WRITE || w->delivery, "a write that is to be placed asks for FI_DELIVERY_COMPLETE in op_flags");
	RULE(a.kind != READ || w->is != gni || (a.addr | a.len | (uintptr_t)a.buf) % READ_ALIGN == 0, "a read is aligned to 4 bytes");
	check_local(w, a.buf, a.len, desc);
	fi_addr_t real = lookup(w, a.peer);
	RULE(shares_cookie(w, a.peer), "peers share a cookie");
	a.peer = real;
	if (w->sending >= QUEUE)
		return -FI_EAGAIN;
	w->sending++;
	w->delayed[w->delays++] = a;
	return 0;
}

static ssize_t ep_write(struct fid_ep *ep, const void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t addr, uint64_t key, void *context)
{
	return delay(ep, (struct access){WRITE, (void *)buf, NULL, NULL, context, len, peer, addr, key}, desc);
}

static ssize_t ep_read(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t addr, uint64_t key, void *context)
{
	return delay(ep, (struct access){READ, buf, NULL, NULL, context, len, peer, addr, key}, desc);
}

static ssize_t ep_compare(struct fid_ep *ep, const void *buf, size_t count, void *desc, const void *compare, void *compare_desc,
			  void *result, void *result_desc, fi_addr_t peer, uint64_t addr, uint64_t key, enum fi_datatype type,
			  enum fi_op op, void *context)
{
	RULE(count == 1 && type == FI_UINT64 && (addr | (uintptr_t)result) % 8 == 0, "an atomic is one aligned word");
	RULE(op == (compare ? FI_CSWAP : FI_SUM), "an atomic is one that Aries has");
	check_local(WORLD(ep, ep), result, 8, result_desc);
	return delay(ep, (struct access){compare ? COMPARE : FETCH, (void *)buf, (void *)compare, result, context, 8, peer, addr, key, op}, desc);
}

static ssize_t ep_fetch(struct fid_ep *ep, const void *buf, size_t count, void *desc, void *result, void *result_desc, fi_addr_t peer,
			uint64_t addr, uint64_t key, enum fi_datatype type, enum fi_op op, void *context)
{
	return ep_compare(ep, buf, count, desc, NULL, NULL, result, result_desc, peer, addr, key, type, op, context);
}

static ssize_t issue(struct fid_ep *ep, struct access *a)
{
	switch (a->kind) {
	case WRITE:
		return fi_write(ep, a->buf, a->len, NULL, a->peer, a->addr, a->key, a->context);
	case READ:
		return fi_read(ep, a->buf, a->len, NULL, a->peer, a->addr, a->key, a->context);
	case FETCH:
		return fi_fetch_atomic(ep, a->buf, 1, NULL, a->result, NULL, a->peer, a->addr, a->key, FI_UINT64, a->op, a->context);
	default:
		return fi_compare_atomic(ep, a->buf, 1, NULL, a->compare, NULL, a->result, NULL, a->peer, a->addr, a->key, FI_UINT64, a->op, a->context);
	}
}

// Completions. Each call issues a random part of the accesses, and returns a
// random part of the completions, in random order.

static int some(struct world *w, int n) { return rand_r(&w->seed) % (n + 1); }

// efa answers a new sender with a handshake of its own. Here the first such answer
// always fails, as when the sender has died (efa_base_ep_write_eq_error).
static void reply(struct world *w)
{
	if (w->is != efa || w->replied)
		return;
	RULE(w->has_eq, "an event queue is bound, or efa aborts");
	w->replied = w->eq_error = true;
}

static void retire(struct world *w, uint64_t flags, void *context)
{
	if (!(flags & FI_RECV))
		w->sending--;
	else if (end_receive(w, context))
		reply(w);
}

static ssize_t cq_read(struct fid_cq *cq, void *buf, size_t count)
{
	struct world *w = WORLD(cq, cq);
	if (w->cancels)
		return -FI_EAVAIL;
	for (int n = some(w, w->delays); n > 0; n--) {
		struct access *a = &w->delayed[some(w, w->delays - 1)];
		if (!issue(w->real_ep, a))
			*a = w->delayed[--w->delays];
	}
	ssize_t n = fi_cq_read(w->real_cq, w->held + w->holds, 2 * QUEUE - w->holds);
	if (n < 0 && n != -FI_EAGAIN)
		return n;
	w->holds += n > 0 ? n : 0;
	if (!w->holds)
		return -FI_EAGAIN;
	n = 1 + some(w, (w->holds < (int)count ? w->holds : (int)count) - 1);
	for (int i = 0; i < n; i++) {
		struct fi_cq_msg_entry *entry = &w->held[some(w, w->holds - 1)];
		retire(w, entry->flags, entry->op_context);
		((struct fi_cq_msg_entry *)buf)[i] = *entry;
		*entry = w->held[--w->holds];
	}
	return n;
}

static ssize_t cq_readfrom(struct fid_cq *cq, void *buf, size_t count, fi_addr_t *from)
{
	memset(from, 0xff, count * sizeof *from); // no sender is known
	return cq_read(cq, buf, count);
}

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
	struct world *w = WORLD(cq, cq);
	if (w->cancels) {
		entry->op_context = w->cancelled[--w->cancels], entry->err = FI_ECANCELED;
		return 1;
	}
	ssize_t n = fi_cq_readerr(w->real_cq, entry, flags);
	if (n == 1 && entry->op_context)
		retire(w, entry->flags, entry->op_context);
	entry->prov_errno = 0;
	return n;
}

static ssize_t eq_read(struct fid_eq *eq, uint32_t *event, void *buf, size_t len, uint64_t flags)
{
	return WORLD(eq, eq)->eq_error ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t eq_readerr(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags)
{
	struct world *w = WORLD(eq, eq);
	if (!w->eq_error)
		return -FI_EAGAIN;
	w->eq_error = false;
	entry->err = FI_EHOSTUNREACH;
	return sizeof *entry;
}

struct fi_ops_ep ep_ops = {sizeof ep_ops, .cancel = ep_cancel};
struct fi_ops_msg msg_ops = {sizeof msg_ops, .recv = ep_recv, .sendmsg = ep_sendmsg};
struct fi_ops_rma rma_ops = {sizeof rma_ops, .read = ep_read, .write = ep_write};
struct fi_ops_atomic atomic_ops = {sizeof atomic_ops, .readwrite = ep_fetch, .compwrite = ep_compare};
struct fi_ops_cq cq_ops = {sizeof cq_ops, .read = cq_read, .readfrom = cq_readfrom, .readerr = cq_readerr};
struct fi_ops_eq eq_ops = {sizeof eq_ops, .read = eq_read, .readerr = eq_readerr};
