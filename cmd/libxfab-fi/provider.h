// What the provider's C files and its Go exports share.

#ifndef XFAB_PROVIDER_H
#define XFAB_PROVIDER_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>

#include "internal/fi/provider_limits.h"

#pragma GCC visibility push(hidden)

// FI_MR_BASIC and FI_MR_SCALABLE, which libfabric 2 warns about but still passes on.
enum { XFAB_MR_BASIC = 1, XFAB_MR_SCALABLE = 2 };

#define XFAB_ATOMIC_ORDER (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

typedef union {
	struct sockaddr any;
	struct sockaddr_in in;
	struct sockaddr_in6 in6;
} xfab_address;

// An object is a libfabric descriptor and the handle of its Go counterpart.
struct xfab_object {
	union {
		struct fid fid;
		struct fid_fabric fabric;
		struct fid_domain domain;
		struct fid_av av;
		struct fid_mr mr;
		struct fid_eq eq;
		struct fid_cq cq;
		struct fid_cntr cntr;
		struct fid_poll poll;
		struct fid_ep ep;
		struct fid_pep pep;
	};
	uintptr_t handle;
	uint32_t api_version;
	uint64_t drained_at; // of a completion queue: when the last read took all there was, or 0
	struct fi_info *info; // of a passive endpoint: the pattern of its connection requests
	struct {
		uint64_t defaults; // the flags of calls that take none
		uint64_t forced;   // FI_COMPLETION, unless completion is selective
	} tx, rx;
};

// A request is any data transfer call.
struct xfab_request {
	uint64_t what;  // the flags of its completion, such as FI_TAGGED | FI_SEND
	uint64_t flags; // the call's own, with FI_COMPLETION if success is to be reported
	void *buf;
	size_t len;
	fi_addr_t peer;
	uintptr_t context; // a number to Go, since programs put anything there
	uint64_t tag, ignore, data;
	uint64_t addr, key;
	uint64_t operand, compare; // of an atomic, as are the rest
	uint8_t op, size;
	bool is_signed;
};

// A forked child has none of the Go runtime's threads, so it must not call Go.
extern bool xfab_forked;
int xfab_refuse_forked(void);
#define GO(call) (xfab_forked ? xfab_refuse_forked() : (call))

#define OBJECT(descriptor) ((struct xfab_object *)(descriptor))
#define HANDLE(descriptor) (OBJECT(descriptor)->handle)

extern struct fi_ops xfab_object_ops;

// OPEN declares o, a new object, and returns from the caller unless Go has opened it.
#define OPEN(class, call)                                                                          \
	struct xfab_object *o = calloc(1, sizeof *o);                                              \
	if (!o)                                                                                    \
		return -FI_ENOMEM;                                                                 \
	o->fid = (struct fid){.fclass = class, .context = context, .ops = &xfab_object_ops};       \
	int err = GO(call);                                                                        \
	if (err) {                                                                                 \
		free(o);                                                                           \
		return err;                                                                        \
	}

// NOSYS fills a slot of an operations table, whatever its arguments.
ssize_t xfab_nosys(void);
#define NOSYS ((void *)xfab_nosys)

enum xfab_severity { XFAB_NOTE, XFAB_WARNING, XFAB_FAILURE };
void xfab_log(enum xfab_severity severity, const char *text);
const char *xfab_param(const char *name);
int xfab_remember(const char *sentence);
const char *xfab_recall(int number, char *buf, size_t len);

int xfab_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		 const struct fi_info *hints, struct fi_info **info);
struct fi_info *xfab_copy_info(const struct fi_info *info);
struct fi_info *xfab_request_info(struct xfab_object *pep, void *from, size_t len);
bool xfab_resolve(const char *node, const char *service, int family, int flags, xfab_address *out);
size_t xfab_address_size(int family);

int xfab_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
int xfab_query_atomic(struct fid_domain *domain, enum fi_datatype type, enum fi_op op,
		      struct fi_atomic_attr *attr, uint64_t flags);
int xfab_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);
int xfab_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context);
int xfab_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **cntr, void *context);
int xfab_poll_open(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **set);
int xfab_trywait(struct fid_fabric *fabric, struct fid **fids, int count);
int xfab_get_wait(struct fid *fid, int command, void *arg);
void xfab_set_transfer_ops(struct fid_ep *ep);

#pragma GCC visibility pop

#endif
