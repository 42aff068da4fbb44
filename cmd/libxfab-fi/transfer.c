//go:build provider

// libfabric's many data transfer calls, each reduced to one xfab_request.

#include "_cgo_export.h"

typedef struct xfab_request request;

// The flags of each kind of call: one that takes flags, one that takes none, and an inject.
#define TX(flags) ((flags) | OBJECT(ep)->tx.forced)
#define RX(flags) ((flags) | OBJECT(ep)->rx.forced)
#define TX_DEFAULT TX(OBJECT(ep)->tx.defaults)
#define RX_DEFAULT RX(OBJECT(ep)->rx.defaults)
#define INJECT FI_INJECT

static ssize_t post(struct fid_ep *ep, request *r, const void *buf, size_t len, fi_addr_t peer, void *context)
{
	if (len && !buf)
		return -FI_EINVAL;
	r->buf = len ? (void *)buf : NULL;
	r->len = len;
	r->peer = peer;
	r->context = (uintptr_t)context;
	return GO(xfabPost(HANDLE(ep), r));
}

static ssize_t postv(struct fid_ep *ep, request *r, const struct iovec *iov, size_t count, fi_addr_t peer,
		     void *context)
{
	if (count > 1 || (count && !iov))
		return -FI_EINVAL;
	return post(ep, r, count ? iov->iov_base : NULL, count ? iov->iov_len : 0, peer, context);
}

// Messages.

#define RECV(...) (&(request){FI_MSG | FI_RECV, __VA_ARGS__})
#define SEND(...) (&(request){FI_MSG | FI_SEND, __VA_ARGS__})

static ssize_t msg_recv(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t peer, void *context)
{
	return post(ep, RECV(RX_DEFAULT), buf, len, peer, context);
}

static ssize_t msg_recvv(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			 void *context)
{
	return postv(ep, RECV(RX_DEFAULT), iov, count, peer, context);
}

static ssize_t msg_recvmsg(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags)
{
	return postv(ep, RECV(RX(flags)), m->msg_iov, m->iov_count, m->addr, m->context);
}

static ssize_t msg_send(struct fid_ep *ep, const void *buf, size_t len, void *desc, fi_addr_t peer, void *context)
{
	return post(ep, SEND(TX_DEFAULT), buf, len, peer, context);
}

static ssize_t msg_sendv(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			 void *context)
{
	return postv(ep, SEND(TX_DEFAULT), iov, count, peer, context);
}

static ssize_t msg_sendmsg(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags)
{
	return postv(ep, SEND(TX(flags), .data = m->data), m->msg_iov, m->iov_count, m->addr, m->context);
}

static ssize_t msg_inject(struct fid_ep *ep, const void *buf, size_t len, fi_addr_t peer)
{
	return post(ep, SEND(INJECT), buf, len, peer, NULL);
}

static ssize_t msg_senddata(struct fid_ep *ep, const void *buf, size_t len, void *desc, uint64_t data, fi_addr_t peer,
			    void *context)
{
	return post(ep, SEND(TX_DEFAULT | FI_REMOTE_CQ_DATA, .data = data), buf, len, peer, context);
}

static ssize_t msg_injectdata(struct fid_ep *ep, const void *buf, size_t len, uint64_t data, fi_addr_t peer)
{
	return post(ep, SEND(INJECT | FI_REMOTE_CQ_DATA, .data = data), buf, len, peer, NULL);
}

static struct fi_ops_msg msg_ops = {
	.size = sizeof msg_ops, .recv = msg_recv, .recvv = msg_recvv, .recvmsg = msg_recvmsg, .send = msg_send,
	.sendv = msg_sendv, .sendmsg = msg_sendmsg, .inject = msg_inject, .senddata = msg_senddata,
	.injectdata = msg_injectdata,
};

// Tagged messages.

#define TRECV(...) (&(request){FI_TAGGED | FI_RECV, __VA_ARGS__})
#define TSEND(...) (&(request){FI_TAGGED | FI_SEND, __VA_ARGS__})

static ssize_t tagged_recv(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t tag,
			   uint64_t ignore, void *context)
{
	return post(ep, TRECV(RX_DEFAULT & ~FI_MULTI_RECV, .tag = tag, .ignore = ignore), buf, len, peer, context);
}

static ssize_t tagged_recvv(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			    uint64_t tag, uint64_t ignore, void *context)
{
	return postv(ep, TRECV(RX_DEFAULT & ~FI_MULTI_RECV, .tag = tag, .ignore = ignore), iov, count, peer, context);
}

static ssize_t tagged_recvmsg(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags)
{
	size_t count = flags & (FI_PEEK | FI_DISCARD) ? 0 : m->iov_count;
	return postv(ep, TRECV(RX(flags), .tag = m->tag, .ignore = m->ignore), m->msg_iov, count, m->addr, m->context);
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t tag,
			   void *context)
{
	return post(ep, TSEND(TX_DEFAULT, .tag = tag), buf, len, peer, context);
}

static ssize_t tagged_sendv(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			    uint64_t tag, void *context)
{
	return postv(ep, TSEND(TX_DEFAULT, .tag = tag), iov, count, peer, context);
}

static ssize_t tagged_sendmsg(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags)
{
	return postv(ep, TSEND(TX(flags), .tag = m->tag, .data = m->data), m->msg_iov, m->iov_count, m->addr,
		     m->context);
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *buf, size_t len, fi_addr_t peer, uint64_t tag)
{
	return post(ep, TSEND(INJECT, .tag = tag), buf, len, peer, NULL);
}

static ssize_t tagged_senddata(struct fid_ep *ep, const void *buf, size_t len, void *desc, uint64_t data,
			       fi_addr_t peer, uint64_t tag, void *context)
{
	return post(ep, TSEND(TX_DEFAULT | FI_REMOTE_CQ_DATA, .tag = tag, .data = data), buf, len, peer, context);
}

static ssize_t tagged_injectdata(struct fid_ep *ep, const void *buf, size_t len, uint64_t data, fi_addr_t peer,
				 uint64_t tag)
{
	return post(ep, TSEND(INJECT | FI_REMOTE_CQ_DATA, .tag = tag, .data = data), buf, len, peer, NULL);
}

static struct fi_ops_tagged tagged_ops = {
	.size = sizeof tagged_ops, .recv = tagged_recv, .recvv = tagged_recvv, .recvmsg = tagged_recvmsg,
	.send = tagged_send, .sendv = tagged_sendv, .sendmsg = tagged_sendmsg, .inject = tagged_inject,
	.senddata = tagged_senddata, .injectdata = tagged_injectdata,
};

// Reads and writes.

#define READ(...) (&(request){FI_RMA | FI_READ, __VA_ARGS__, .addr = addr, .key = key})
#define WRITE(...) (&(request){FI_RMA | FI_WRITE, __VA_ARGS__, .addr = addr, .key = key})

static ssize_t rma_read(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t addr,
			uint64_t key, void *context)
{
	return post(ep, READ(TX_DEFAULT), buf, len, peer, context);
}

static ssize_t rma_readv(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			 uint64_t addr, uint64_t key, void *context)
{
	return postv(ep, READ(TX_DEFAULT), iov, count, peer, context);
}

static ssize_t rma_msg(struct fid_ep *ep, uint64_t what, const struct fi_msg_rma *m, uint64_t flags)
{
	if (m->rma_iov_count != 1 || !m->rma_iov || (m->iov_count && m->msg_iov && m->msg_iov->iov_len > m->rma_iov->len))
		return -FI_EINVAL;
	request r = {what, TX(flags), .addr = m->rma_iov->addr, .key = m->rma_iov->key, .data = m->data};
	return postv(ep, &r, m->msg_iov, m->iov_count, m->addr, m->context);
}

static ssize_t rma_readmsg(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags)
{
	return rma_msg(ep, FI_RMA | FI_READ, m, flags);
}

static ssize_t rma_write(struct fid_ep *ep, const void *buf, size_t len, void *desc, fi_addr_t peer, uint64_t addr,
			 uint64_t key, void *context)
{
	return post(ep, WRITE(TX_DEFAULT), buf, len, peer, context);
}

static ssize_t rma_writev(struct fid_ep *ep, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
			  uint64_t addr, uint64_t key, void *context)
{
	return postv(ep, WRITE(TX_DEFAULT), iov, count, peer, context);
}

static ssize_t rma_writemsg(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags)
{
	return rma_msg(ep, FI_RMA | FI_WRITE, m, flags);
}

static ssize_t rma_inject(struct fid_ep *ep, const void *buf, size_t len, fi_addr_t peer, uint64_t addr, uint64_t key)
{
	return post(ep, WRITE(INJECT), buf, len, peer, NULL);
}

static ssize_t rma_writedata(struct fid_ep *ep, const void *buf, size_t len, void *desc, uint64_t data, fi_addr_t peer,
			     uint64_t addr, uint64_t key, void *context)
{
	return post(ep, WRITE(TX_DEFAULT | FI_REMOTE_CQ_DATA, .data = data), buf, len, peer, context);
}

static ssize_t rma_injectdata(struct fid_ep *ep, const void *buf, size_t len, uint64_t data, fi_addr_t peer,
			      uint64_t addr, uint64_t key)
{
	return post(ep, WRITE(INJECT | FI_REMOTE_CQ_DATA, .data = data), buf, len, peer, NULL);
}

static struct fi_ops_rma rma_ops = {
	.size = sizeof rma_ops, .read = rma_read, .readv = rma_readv, .readmsg = rma_readmsg, .write = rma_write,
	.writev = rma_writev, .writemsg = rma_writemsg, .inject = rma_inject, .writedata = rma_writedata,
	.injectdata = rma_injectdata,
};

// Atomics. Their form is 0, FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC.

// The integer types come first in enum fi_datatype: by size, the signed before the unsigned.
static size_t size_of(enum fi_datatype type) { return (unsigned)type <= FI_UINT64 ? 1 << type / 2 : 0; }

static int valid(uint64_t form, enum fi_datatype type, enum fi_op op, size_t *count)
{
	bool known = form == FI_COMPARE_ATOMIC ? op >= FI_CSWAP && op <= FI_MSWAP :
						 (unsigned)op <= FI_ATOMIC_WRITE && (form || op != FI_ATOMIC_READ);
	if (!known || !size_of(type))
		return -FI_EOPNOTSUPP;
	if (count)
		*count = 1;
	return 0;
}

int xfab_query_atomic(struct fid_domain *domain, enum fi_datatype type, enum fi_op op, struct fi_atomic_attr *attr,
		      uint64_t flags)
{
	if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
		return -FI_EBADFLAGS;
	if (attr)
		attr->size = size_of(type);
	return valid(flags, type, op, attr ? &attr->count : NULL);
}

// An atomic is the arguments of any atomic call. Its pointers are to one value, or NULL.
struct atomic {
	uint64_t form, flags;
	size_t count;
	const void *operand, *expect;
	void *result;
};

static ssize_t post_atomic(struct fid_ep *ep, struct atomic a, fi_addr_t peer, uint64_t addr, uint64_t key,
			   enum fi_datatype type, enum fi_op op, void *context)
{
	int err = valid(a.form, type, op, NULL);
	if (err)
		return err;
	if (a.count > 1)
		return -FI_EMSGSIZE;
	request r = {FI_ATOMIC | (a.form ? FI_READ : FI_WRITE), a.flags, .addr = addr, .key = key,
		     .op = op, .size = size_of(type), .is_signed = type % 2 == 0};
	if (!a.count || (op != FI_ATOMIC_READ && !a.operand) || (a.form == FI_COMPARE_ATOMIC && !a.expect))
		return -FI_EINVAL;
	if (op != FI_ATOMIC_READ)
		memcpy(&r.operand, a.operand, r.size);
	if (a.expect)
		memcpy(&r.compare, a.expect, r.size);
	return post(ep, &r, a.result, a.form ? r.size : 0, peer, context);
}

static void *word(const struct fi_ioc *iov, size_t count) { return iov && count == 1 && iov->count ? iov->addr : NULL; }

static size_t words(const struct fi_ioc *iov, size_t count) { return iov && count == 1 ? iov->count : count; }

static ssize_t post_atomic_msg(struct fid_ep *ep, struct atomic a, const struct fi_msg_atomic *m)
{
	if (m->rma_iov_count != 1 || !m->rma_iov)
		return -FI_EINVAL;
	a.count = m->op == FI_ATOMIC_READ ? m->rma_iov->count : words(m->msg_iov, m->iov_count);
	a.operand = word(m->msg_iov, m->iov_count);
	return post_atomic(ep, a, m->addr, m->rma_iov->addr, m->rma_iov->key, m->datatype, m->op, m->context);
}

// Most atomic calls end with these parameters.
#define TARGET fi_addr_t peer, uint64_t addr, uint64_t key, enum fi_datatype type, enum fi_op op
#define POST_ATOMIC(context, ...) post_atomic(ep, (struct atomic){__VA_ARGS__}, peer, addr, key, type, op, context)

static ssize_t atomic_write(struct fid_ep *ep, const void *buf, size_t count, void *desc, TARGET, void *context)
{
	return POST_ATOMIC(context, 0, TX_DEFAULT, count, buf);
}

static ssize_t atomic_writev(struct fid_ep *ep, const struct fi_ioc *iov, void **desc, size_t count, TARGET,
			     void *context)
{
	return POST_ATOMIC(context, 0, TX_DEFAULT, words(iov, count), word(iov, count));
}

static ssize_t atomic_writemsg(struct fid_ep *ep, const struct fi_msg_atomic *m, uint64_t flags)
{
	return post_atomic_msg(ep, (struct atomic){0, TX(flags)}, m);
}

static ssize_t atomic_inject(struct fid_ep *ep, const void *buf, size_t count, TARGET)
{
	return POST_ATOMIC(NULL, 0, INJECT, count, buf);
}

static ssize_t atomic_fetch(struct fid_ep *ep, const void *buf, size_t count, void *desc, void *result,
			    void *result_desc, TARGET, void *context)
{
	return POST_ATOMIC(context, FI_FETCH_ATOMIC, TX_DEFAULT, count, buf, NULL, result);
}

static ssize_t atomic_fetchv(struct fid_ep *ep, const struct fi_ioc *iov, void **desc, size_t count,
			     struct fi_ioc *result, void **result_desc, size_t results, TARGET, void *context)
{
	size_t n = op == FI_ATOMIC_READ ? words(result, results) : words(iov, count);
	return POST_ATOMIC(context, FI_FETCH_ATOMIC, TX_DEFAULT, n, word(iov, count), NULL, word(result, results));
}

static ssize_t atomic_fetchmsg(struct fid_ep *ep, const struct fi_msg_atomic *m, struct fi_ioc *result,
			       void **result_desc, size_t results, uint64_t flags)
{
	return post_atomic_msg(ep, (struct atomic){FI_FETCH_ATOMIC, TX(flags), .result = word(result, results)}, m);
}

static ssize_t atomic_compare(struct fid_ep *ep, const void *buf, size_t count, void *desc, const void *expect,
			      void *expect_desc, void *result, void *result_desc, TARGET, void *context)
{
	return POST_ATOMIC(context, FI_COMPARE_ATOMIC, TX_DEFAULT, count, buf, expect, result);
}

static ssize_t atomic_comparev(struct fid_ep *ep, const struct fi_ioc *iov, void **desc, size_t count,
			       const struct fi_ioc *expect, void **expect_desc, size_t expects, struct fi_ioc *result,
			       void **result_desc, size_t results, TARGET, void *context)
{
	return POST_ATOMIC(context, FI_COMPARE_ATOMIC, TX_DEFAULT, words(iov, count), word(iov, count),
			   word(expect, expects), word(result, results));
}

static ssize_t atomic_comparemsg(struct fid_ep *ep, const struct fi_msg_atomic *m, const struct fi_ioc *expect,
				 void **expect_desc, size_t expects, struct fi_ioc *result, void **result_desc,
				 size_t results, uint64_t flags)
{
	struct atomic a = {FI_COMPARE_ATOMIC, TX(flags), .expect = word(expect, expects), .result = word(result, results)};
	return post_atomic_msg(ep, a, m);
}

static int write_valid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op, size_t *count)
{
	return valid(0, type, op, count);
}

static int fetch_valid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op, size_t *count)
{
	return valid(FI_FETCH_ATOMIC, type, op, count);
}

static int compare_valid(struct fid_ep *ep, enum fi_datatype type, enum fi_op op, size_t *count)
{
	return valid(FI_COMPARE_ATOMIC, type, op, count);
}

static struct fi_ops_atomic atomic_ops = {
	.size = sizeof atomic_ops, .write = atomic_write, .writev = atomic_writev, .writemsg = atomic_writemsg,
	.inject = atomic_inject, .readwrite = atomic_fetch, .readwritev = atomic_fetchv, .readwritemsg = atomic_fetchmsg,
	.compwrite = atomic_compare, .compwritev = atomic_comparev, .compwritemsg = atomic_comparemsg,
	.writevalid = write_valid, .readwritevalid = fetch_valid, .compwritevalid = compare_valid,
};

static struct fi_ops_collective collective_ops = {
	.size = sizeof collective_ops, .barrier = NOSYS, .broadcast = NOSYS, .alltoall = NOSYS, .allreduce = NOSYS,
	.allgather = NOSYS, .reduce_scatter = NOSYS, .reduce = NOSYS, .scatter = NOSYS, .gather = NOSYS, .msg = NOSYS,
};

void xfab_set_transfer_ops(struct fid_ep *ep)
{
	ep->msg = &msg_ops;
	ep->tagged = &tagged_ops;
	ep->rma = &rma_ops;
	ep->atomic = &atomic_ops;
	ep->collective = &collective_ops;
}
