// Go cannot call a function pointer, nor fill a union. These functions do.

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// Each entry is a result type, a name, its parameters, and those as arguments.
#define XV_IBVERBS(F) \
	F(int, ibv_query_device, (struct ibv_context *c, struct ibv_device_attr *a), (c, a)) \
	F(const char *, ibv_wc_status_str, (enum ibv_wc_status s), (s)) \
	F(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *c), (c)) \
	F(int, ibv_dealloc_pd, (struct ibv_pd *pd), (pd)) \
	F(struct ibv_mr *, ibv_reg_mr, (struct ibv_pd *pd, void *p, size_t n, int access), (pd, p, n, access)) \
	F(int, ibv_dereg_mr, (struct ibv_mr *mr), (mr)) \
	F(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *c), (c)) \
	F(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *ch), (ch)) \
	F(struct ibv_cq *, ibv_create_cq, (struct ibv_context *c, int n, void *user, struct ibv_comp_channel *ch, int vector), (c, n, user, ch, vector)) \
	F(int, ibv_destroy_cq, (struct ibv_cq *cq), (cq)) \
	F(int, ibv_get_cq_event, (struct ibv_comp_channel *ch, struct ibv_cq **cq, void **user), (ch, cq, user)) \
	F(void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned n), (cq, n)) \
	F(struct ibv_srq *, ibv_create_srq, (struct ibv_pd *pd, struct ibv_srq_init_attr *a), (pd, a)) \
	F(int, ibv_destroy_srq, (struct ibv_srq *srq), (srq)) \
	F(int, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *a, int mask), (qp, a, mask))

#define XV_RDMACM(F) \
	F(struct ibv_context **, rdma_get_devices, (int *n), (n)) \
	F(void, rdma_free_devices, (struct ibv_context **list), (list)) \
	F(struct rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	F(void, rdma_destroy_event_channel, (struct rdma_event_channel *ch), (ch)) \
	F(int, rdma_get_cm_event, (struct rdma_event_channel *ch, struct rdma_cm_event **e), (ch, e)) \
	F(int, rdma_ack_cm_event, (struct rdma_cm_event *e), (e)) \
	F(int, rdma_create_id, (struct rdma_event_channel *ch, struct rdma_cm_id **id, void *user, enum rdma_port_space ps), (ch, id, user, ps)) \
	F(int, rdma_destroy_id, (struct rdma_cm_id *id), (id)) \
	F(int, rdma_set_option, (struct rdma_cm_id *id, int level, int name, void *p, size_t n), (id, level, name, p, n)) \
	F(int, rdma_bind_addr, (struct rdma_cm_id *id, struct sockaddr *a), (id, a)) \
	F(int, rdma_listen, (struct rdma_cm_id *id, int backlog), (id, backlog)) \
	F(int, rdma_resolve_addr, (struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int ms), (id, from, to, ms)) \
	F(int, rdma_resolve_route, (struct rdma_cm_id *id, int ms), (id, ms)) \
	F(int, rdma_create_qp, (struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *a), (id, pd, a)) \
	F(void, rdma_destroy_qp, (struct rdma_cm_id *id), (id)) \
	F(int, rdma_connect, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p)) \
	F(int, rdma_accept, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p)) \
	F(int, rdma_reject, (struct rdma_cm_id *id, const void *p, uint8_t n), (id, p, n)) \
	F(int, rdma_disconnect, (struct rdma_cm_id *id), (id))

// xv_NAME calls the loaded NAME.
#define XV_DECLARE(result, name, parameters, arguments) result xv_##name parameters;
XV_IBVERBS(XV_DECLARE)
XV_RDMACM(XV_DECLARE)

// xv_load loads both libraries. It returns NULL, or the reason for free.
char *xv_load(void);

// XV_BATCH is the most work requests that one call posts.
#define XV_BATCH 64

// xv_work is a work request with one buffer. Go's Work has the same layout.
struct xv_work {
	uint64_t id, addr, remote_addr, compare_add, swap;
	uint32_t length, lkey, rkey;
	uint16_t opcode, flags;
};

// These return 0 or an errno.
int xv_post_send(struct ibv_qp *qp, const struct xv_work *work, int n);
int xv_post_receive(struct ibv_srq *srq, const struct xv_work *work, int n);
int xv_arm(struct ibv_cq *cq);
