//go:build verbs && linux && cgo

#include <dlfcn.h>
#include <string.h>

#include "shim.h"

#define DEFINE(result, name, parameters, arguments) \
	static __typeof__(name) *loaded_##name; \
	result xv_##name parameters { return loaded_##name arguments; }
XV_IBVERBS(DEFINE)
XV_RDMACM(DEFINE)

#define OPEN(file) \
	if (!(library = dlopen(file, RTLD_NOW))) \
		return strdup(dlerror());
#define FIND(result, name, parameters, arguments) \
	if (!(loaded_##name = dlsym(library, #name))) \
		return strdup(dlerror());

char *xv_load(void)
{
	void *library;

	OPEN("libibverbs.so.1")
	XV_IBVERBS(FIND)
	OPEN("librdmacm.so.1")
	XV_RDMACM(FIND)
	return NULL;
}

// Some providers return -1 and set errno where the manual promises the errno itself.
static int error_of(int result)
{
	return result < 0 ? (errno ? errno : EIO) : result;
}

int xv_post_send(struct ibv_qp *qp, const struct xv_work *work, int n)
{
	struct ibv_send_wr wr[XV_BATCH], *bad;
	struct ibv_sge sge[XV_BATCH];

	for (int i = 0; i < n; i++) {
		const struct xv_work *w = &work[i];

		sge[i] = (struct ibv_sge){.addr = w->addr, .length = w->length, .lkey = w->lkey};
		wr[i] = (struct ibv_send_wr){
			.wr_id = w->id, .next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = &sge[i], .num_sge = 1,
			.opcode = w->opcode, .send_flags = w->flags,
		};
		if (w->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || w->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
			wr[i].wr.atomic.remote_addr = w->remote_addr;
			wr[i].wr.atomic.compare_add = w->compare_add;
			wr[i].wr.atomic.swap = w->swap;
			wr[i].wr.atomic.rkey = w->rkey;
		} else {
			wr[i].wr.rdma.remote_addr = w->remote_addr;
			wr[i].wr.rdma.rkey = w->rkey;
		}
	}
	return error_of(ibv_post_send(qp, wr, &bad));
}

int xv_post_receive(struct ibv_srq *srq, const struct xv_work *work, int n)
{
	struct ibv_recv_wr wr[XV_BATCH], *bad;
	struct ibv_sge sge[XV_BATCH];

	for (int i = 0; i < n; i++) {
		const struct xv_work *w = &work[i];

		sge[i] = (struct ibv_sge){.addr = w->addr, .length = w->length, .lkey = w->lkey};
		wr[i] = (struct ibv_recv_wr){
			.wr_id = w->id, .next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = &sge[i], .num_sge = 1,
		};
	}
	return error_of(ibv_post_srq_recv(srq, wr, &bad));
}

// xv_arm takes the event that the last arming may have raised, and asks for another.
int xv_arm(struct ibv_cq *cq)
{
	struct ibv_cq *fired;
	void *user;

	if (xv_ibv_get_cq_event(cq->channel, &fired, &user) == 0)
		xv_ibv_ack_cq_events(fired, 1);
	else if (errno != EAGAIN && errno != EINTR)
		return errno;
	return error_of(ibv_req_notify_cq(cq, 0));
}
