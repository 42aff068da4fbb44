// A stand-in for libfabric, for tests alone. It offers a provider "gni" that is
// the real tcp;ofi_rxm under the rules of libfabric 1.20's prov/gni, and "cxi"
// and "efa", which differ from it in their addresses and registration modes.
// It shows that xfab keeps those rules. It is no evidence about the hardware.
//
// A call that breaks a rule ends the process, so no test can mistake it for an
// expected failure. A call that xfab does not make is left out, and so crashes.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define RULE(holds, text)                                                 \
	do {                                                              \
		if (!(holds)) {                                           \
			fprintf(stderr, "broken rule: %s\n", text);       \
			_exit(99);                                        \
		}                                                         \
	} while (0)

enum {
	MR_BASIC = 1,
	QUEUE = 500,     // GNIX_TX_SIZE_DEFAULT, GNIX_RX_SIZE_DEFAULT
	INJECT = 64,     // GNIX_INJECT_SIZE
	READ_ALIGN = 4,  // GNI_READ_ALIGN
	COOKIE_AT = 24,  // among the reserved bytes: gni leaves an address's own cookie zero
	SOCKADDR = 16,   // the real address, which ends ours
	PEERS = 8192,
	JOB_COOKIE = 0x5eed0000,
	UNGRANTED_COOKIE = 0xbad,
};

#define BASIC_BITS (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define OP_FLAGS (FI_INJECT | FI_COMPLETION | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define SEND_FLAGS (FI_COMPLETION | FI_MORE | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_FENCE)

static const struct persona {
	const char *name;
	size_t address_size;
	int mr_mode;
} personas[] = {
	{"gni", 48, BASIC_BITS},
	{"cxi", 16, FI_MR_ENDPOINT | FI_MR_ALLOCATED},
	{"efa", 32, FI_MR_LOCAL | BASIC_BITS},
}, *const gni = personas;

// An access waits here for a random time before the real provider gets it.
struct access {
	enum { WRITE, READ, FETCH, COMPARE } kind;
	void *buf, *compare, *result, *context;
	size_t len;
	fi_addr_t peer;
	uint64_t addr, key;
	enum fi_op op;
};

// A world is a fabric with one of everything, which is all that xfab opens.
struct world {
	struct fid_fabric fabric, *real_fabric;
	struct fid_domain domain, *real_domain;
	struct fid_av av, *real_av;
	struct fid_cq cq, *real_cq;
	struct fid_ep ep, *real_ep;
	struct fi_info *real_info;
	const struct persona *is;
	uint32_t cookie;
	bool lazy, delivery, enabled;
	unsigned seed;
	_Atomic int registrations;
	int sending, receiving;
	struct { bool used; uint32_t cookie; fi_addr_t real; } peers[PEERS];
	struct access delayed[QUEUE];
	struct fi_cq_msg_entry held[2 * QUEUE];
	int delays, holds;
};

struct memory {
	struct fid_mr mr, *real;
	struct world *w;
	char *start;
	size_t len;
	bool bound;
};

#define WORLD(pointer, member) container_of(pointer, struct world, member)

static void *library;

#define REAL(name, version) ((__typeof__(name) *)dlvsym(library, #name, version))

__attribute__((constructor)) static void load(void)
{
	RULE(library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND), "the real libfabric is installed");
}

uint32_t fi_version(void) { return FI_VERSION(1, 20); }
const char *fi_strerror(int err) { return REAL(fi_strerror, "FABRIC_1.0")(err); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo, "FABRIC_1.3")(info); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo, "FABRIC_1.3")(info); }

int GNI_GetPtag(uint32_t device, uint32_t cookie, uint8_t *ptag)
{
	*ptag = 1;
	return cookie == UNGRANTED_COOKIE;
}

static const struct persona *persona(const char *name)
{
	for (size_t i = 0; i < sizeof personas / sizeof *personas; i++)
		if (name && !strcmp(name, personas[i].name))
			return &personas[i];
	return NULL;
}

static int real_getinfo(const struct persona *is, struct fi_info **info)
{
	struct fi_info *hints = fi_dupinfo(NULL);
	hints->caps = FI_MSG | FI_RMA | FI_ATOMIC;
	hints->addr_format = FI_SOCKADDR_IN;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
	hints->domain_attr->mr_mode = is->mr_mode & FI_MR_VIRT_ADDR ? MR_BASIC : 0;
	int err = REAL(fi_getinfo, "FABRIC_1.3")(FI_VERSION(1, 11), NULL, NULL, 0, hints, info);
	fi_freeinfo(hints);
	return err;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **info)
{
	const struct persona *is = hints ? persona(hints->fabric_attr->prov_name) : gni;
	if (!is)
		return -FI_ENODATA;
	if (hints) {
		int offered = hints->domain_attr->mr_mode == MR_BASIC ? BASIC_BITS : hints->domain_attr->mr_mode;
		if ((offered & is->mr_mode) != is->mr_mode || hints->tx_attr->op_flags & ~OP_FLAGS || hints->tx_attr->inject_size > INJECT ||
		    (hints->domain_attr->name && strcmp(hints->domain_attr->name, "strict0")))
			return -FI_ENODATA;
		RULE(!hints->caps || hints->ep_attr->type == FI_EP_RDM, "endpoints are RDM, since fi_shutdown tells no peer");
		RULE(!(hints->tx_attr->msg_order & ~FI_ORDER_SAS) && !hints->tx_attr->comp_order, "only sends are ordered");
		RULE(!hints->caps || strcmp(is->name, "cxi") || !(offered & FI_MR_PROV_KEY), "cxi's own keys are declined, since it reuses them");
		RULE(!node && !service, "a fabric address is no IP address");
	}
	int err = real_getinfo(is, info);
	if (err)
		return err;
	struct fi_info *i = *info;
	fi_freeinfo(i->next);
	i->next = NULL;
	free(i->fabric_attr->prov_name);
	free(i->domain_attr->name);
	i->fabric_attr->prov_name = strdup(is->name);
	i->domain_attr->name = strdup("strict0");
	i->domain_attr->mr_mode = is->mr_mode;
	i->tx_attr->op_flags = hints ? hints->tx_attr->op_flags : 0;
	i->tx_attr->size = i->rx_attr->size = QUEUE;
	i->tx_attr->inject_size = INJECT;
	i->tx_attr->rma_iov_limit = 1;
	i->tx_attr->msg_order = i->rx_attr->msg_order = FI_ORDER_SAS;
	return 0;
}

// Memory.

static int mr_close(struct fid *fid)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	int err = fi_close(&m->real->fid);
	m->w->registrations--;
	free(m);
	return err;
}

static int mr_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	RULE(m->w->is->mr_mode & FI_MR_ENDPOINT && to == &m->w->ep.fid && m->w->enabled, "memory is bound only under FI_MR_ENDPOINT, to an enabled endpoint");
	m->bound = true;
	return 0;
}

static int mr_enable(struct fid *fid, int command, void *arg)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	RULE(command == FI_ENABLE && m->bound, "memory is bound before it is enabled");
	m->mr.key = fi_mr_key(m->real);
	return 0;
}

// hold makes one registration slow: it removes the file $STRICT_HOLD, and waits for that to be back.
static void hold(void)
{
	const char *path = getenv("STRICT_HOLD");
	if (!path || unlink(path))
		return;
	for (int ms = 0; unlink(path); ms++) {
		RULE(ms < 20000, "the test goes on during a registration");
		usleep(1000);
	}
}

static int mr_reg(struct fid *fid, const void *buf, size_t len, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags,
		  struct fid_mr **mr, void *context)
{
	static struct fi_ops ops = {sizeof ops, .close = mr_close, .bind = mr_bind, .control = mr_enable};
	struct world *w = WORLD(fid, domain.fid);
	RULE(buf && len && access && !offset && !flags, "a registration has memory and rights, and no offset or flags");
	RULE(!w->lazy, "lazy deregistration is off");
	RULE(w->is->mr_mode & FI_MR_PROV_KEY || key <= UINT32_MAX, "a chosen key has 32 bits");
	hold();
	struct memory *m = calloc(1, sizeof *m);
	int err = fi_mr_reg(w->real_domain, buf, len, access, 0, key, 0, &m->real, NULL);
	if (err) {
		free(m);
		return err;
	}
	m->w = w, m->start = (char *)buf, m->len = len;
	m->mr = (struct fid_mr){{FI_CLASS_MR, context, &ops}, m, w->is->mr_mode & FI_MR_ENDPOINT ? FI_KEY_NOTAVAIL : fi_mr_key(m->real)};
	w->registrations++;
	*mr = &m->mr;
	return 0;
}

static void check_local(struct world *w, const void *buf, size_t len, struct memory *m)
{
	RULE(m || !(w->is->mr_mode & FI_MR_LOCAL), "under FI_MR_LOCAL every buffer has a descriptor");
	RULE(!m || ((char *)buf >= m->start && (char *)buf + len <= m->start + m->len), "a buffer lies within its descriptor");
}

// Addresses. Ours are large numbers, so that none is valid by accident.

#define FIRST_PEER 0x7700000000ULL

static int av_insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *addr, uint64_t flags, void *context)
{
	struct world *w = WORLD(av, av);
	int i = 0;
	while (i < PEERS && w->peers[i].used)
		i++;
	if (i == PEERS || fi_av_insert(w->real_av, (char *)name + w->is->address_size - SOCKADDR, 1, &w->peers[i].real, 0, NULL) != 1)
		return -FI_EINVAL;
	w->peers[i].used = true;
	w->peers[i].cookie = w->cookie;
	if (w->is == gni)
		memcpy(&w->peers[i].cookie, (char *)name + COOKIE_AT, 4);
	*addr = FIRST_PEER + i;
	return 1;
}

static fi_addr_t lookup(struct world *w, fi_addr_t addr)
{
	RULE(addr - FIRST_PEER < PEERS && w->peers[addr - FIRST_PEER].used, "an address is in the address vector");
	return w->peers[addr - FIRST_PEER].real;
}

static bool shares_cookie(struct world *w, fi_addr_t addr) { return w->peers[addr - FIRST_PEER].cookie == w->cookie; }

static int av_remove(struct fid_av *av, fi_addr_t *addr, size_t count, uint64_t flags)
{
	struct world *w = WORLD(av, av);
	fi_addr_t real = lookup(w, *addr);
	for (int i = 0; i < w->delays; i++)
		RULE(w->delayed[i].peer != real, "an address is not removed under its operations");
	w->peers[*addr - FIRST_PEER].used = false;
	return fi_av_remove(w->real_av, &real, 1, 0);
}

static int ep_getname(struct fid *fid, void *name, size_t *size)
{
	struct world *w = WORLD(fid, ep.fid);
	size_t room = *size, real = SOCKADDR;
	if (room < (*size = w->is->address_size))
		return -FI_ETOOSMALL;
	memset(name, 0, *size);
	if (w->is == gni)
		memcpy((char *)name + COOKIE_AT, &w->cookie, 4);
	return fi_getname(&w->real_ep->fid, (char *)name + *size - SOCKADDR, &real);
}

// Operations. Messages go at once, and so overtake accesses.

static ssize_t ep_sendmsg(struct fid_ep *ep, const struct fi_msg *msg, uint64_t flags)
{
	struct world *w = WORLD(ep, ep);
	RULE(msg->iov_count == 1 && !(flags & ~SEND_FLAGS), "a send has one buffer, and flags that gni heeds");
	RULE(!(flags & FI_INJECT) || msg->msg_iov->iov_len <= INJECT, "inject is at most 64 bytes");
	check_local(w, msg->msg_iov->iov_base, msg->msg_iov->iov_len, msg->desc ? *msg->desc : NULL);
	struct fi_msg real = *msg;
	real.addr = lookup(w, msg->addr), real.desc = NULL;
	if (!shares_cookie(w, msg->addr))
		return 0; // it is lost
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
	w->receiving += !err;
	return err;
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

static void retire(struct world *w, uint64_t flags) { --*(flags & FI_RECV ? &w->receiving : &w->sending); }

static ssize_t cq_read(struct fid_cq *cq, void *buf, size_t count)
{
	struct world *w = WORLD(cq, cq);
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
		retire(w, entry->flags);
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
	ssize_t n = fi_cq_readerr(WORLD(cq, cq)->real_cq, entry, flags);
	if (n == 1 && entry->op_context)
		retire(WORLD(cq, cq), entry->flags);
	entry->prov_errno = 0;
	return n;
}

// Opening and closing.

static int object_close(struct fid *fid)
{
	struct world *w = fid->context;
	switch (fid->fclass) {
	case FI_CLASS_EP:
		return fi_close(&w->real_ep->fid);
	case FI_CLASS_CQ:
		return fi_close(&w->real_cq->fid);
	case FI_CLASS_AV:
		return fi_close(&w->real_av->fid);
	case FI_CLASS_DOMAIN:
		RULE(!w->registrations, "memory is closed before its domain");
		return fi_close(&w->real_domain->fid);
	}
	int err = fi_close(&w->real_fabric->fid);
	fi_freeinfo(w->real_info);
	free(w);
	return err;
}

static int ep_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct world *w = fid->context;
	return fi_ep_bind(w->real_ep, to == &w->av.fid ? &w->real_av->fid : &w->real_cq->fid, flags);
}

static int control(struct fid *fid, int command, void *arg)
{
	struct world *w = fid->context;
	RULE(fid == &w->ep.fid && command == FI_ENABLE, "there is no wait descriptor");
	w->enabled = true;
	return fi_enable(w->real_ep);
}

static int set_val(struct fid *fid, int which, void *value)
{
	enum { GNI_MR_CACHE_LAZY_DEREG = 14, GNI_MR_CACHE = 15 };
	struct world *w = fid->context;
	if (which == GNI_MR_CACHE_LAZY_DEREG)
		w->lazy = *(int32_t *)value;
	else
		RULE(which == GNI_MR_CACHE && !strcmp(*(char **)value, "none") && !w->enabled, "the cache is chosen first, by name");
	return 0;
}

static int ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
	static void *domain_ops[3] = {set_val};
	*ops = domain_ops;
	return ((struct world *)fid->context)->is == gni && !strcmp(name, "domain ops 1") ? 0 : -FI_EINVAL;
}

static struct fid object(struct world *w, size_t class)
{
	static struct fi_ops ops = {sizeof ops, .close = object_close, .bind = ep_bind, .control = control, .ops_open = ops_open};
	return (struct fid){class, w, &ops};
}

static int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context)
{
	static struct fi_ops_av ops = {sizeof ops, .insert = av_insert, .remove = av_remove};
	struct world *w = WORLD(domain, domain);
	RULE(!attr->name && !(attr->flags & FI_EVENT), "an address vector has no name and no events");
	w->av = (struct fid_av){object(w, FI_CLASS_AV), &ops};
	*av = &w->av;
	return fi_av_open(w->real_domain, attr, &w->real_av, NULL);
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context)
{
	static struct fi_ops_cq ops = {sizeof ops, .read = cq_read, .readfrom = cq_readfrom, .readerr = cq_readerr};
	struct world *w = WORLD(domain, domain);
	RULE(attr->wait_obj != FI_WAIT_FD && attr->format == FI_CQ_FORMAT_MSG, "there is no wait descriptor");
	w->cq = (struct fid_cq){object(w, FI_CLASS_CQ), &ops};
	*cq = &w->cq;
	return fi_cq_open(w->real_domain, attr, &w->real_cq, NULL);
}

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
	static struct fi_ops_cm cm = {sizeof cm, .getname = ep_getname};
	static struct fi_ops_msg msg = {sizeof msg, .recv = ep_recv, .sendmsg = ep_sendmsg};
	static struct fi_ops_rma rma = {sizeof rma, .read = ep_read, .write = ep_write};
	static struct fi_ops_atomic atomic = {sizeof atomic, .readwrite = ep_fetch, .compwrite = ep_compare};
	struct world *w = WORLD(domain, domain);
	w->delivery = info->tx_attr->op_flags & FI_DELIVERY_COMPLETE;
	w->ep = (struct fid_ep){object(w, FI_CLASS_EP), .cm = &cm, .msg = &msg, .rma = &rma, .atomic = &atomic};
	*ep = &w->ep;
	return fi_endpoint(w->real_domain, w->real_info, &w->real_ep, NULL);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	static struct fi_ops_domain ops = {sizeof ops, .av_open = av_open, .cq_open = cq_open, .endpoint = ep_open};
	static struct fi_ops_mr mr = {sizeof mr, .reg = mr_reg};
	struct world *w = WORLD(fabric, fabric);
	const uint32_t *key = (uint32_t *)info->domain_attr->auth_key;
	RULE(!key || (w->is == gni && info->domain_attr->auth_key_size == 8 && key[0] == 0), "an auth_key is the type 0 and a cookie");
	w->cookie = key ? key[1] : JOB_COOKIE;
	RULE(w->cookie != UNGRANTED_COOKIE, "the cookie was given to the job");
	w->lazy = w->is == gni;
	w->domain = (struct fid_domain){object(w, FI_CLASS_DOMAIN), &ops, &mr};
	*domain = &w->domain;
	return fi_domain(w->real_fabric, w->real_info, &w->real_domain, NULL);
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static struct fi_ops_fabric ops = {sizeof ops, .domain = domain_open};
	struct world *w = calloc(1, sizeof *w);
	w->is = persona(attr->prov_name);
	w->seed = 1;
	w->fabric = (struct fid_fabric){object(w, FI_CLASS_FABRIC), &ops};
	*fabric = &w->fabric;
	int err = real_getinfo(w->is, &w->real_info);
	return err ? err : REAL(fi_fabric, "FABRIC_1.1")(w->real_info->fabric_attr, &w->real_fabric, NULL);
}
