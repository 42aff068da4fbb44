//go:build ofi && linux && cgo

#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

// The newest interface asked for. From 1.18 on, efa uses its device's RDMA.
#define NEWEST_API FI_VERSION(1, 18)

// FI_MR_BASIC, which the headers of libfabric 2 warn of.
#define MR_BASIC 1

static struct {
	void *handle;
	uint32_t api;
	bool caches;
	__typeof__(fi_version) *version;
	__typeof__(fi_getinfo) *getinfo;
	__typeof__(fi_freeinfo) *freeinfo;
	__typeof__(fi_dupinfo) *dupinfo;
	__typeof__(fi_fabric) *fabric;
	__typeof__(fi_strerror) *strerror;
} lib;

// Settings that are made unless the user has made them.
static const char *const environment[][2] = {
	// The psm libraries would install handlers for SIGSEGV and others.
	{"IPATH_NO_BACKTRACE", "1"},
	{"HFI_NO_BACKTRACE", "1"},
	// A registration cache watches libc, and Go returns pages to the kernel without it.
	{"FI_MR_CACHE_MAX_COUNT", "0"},
	{"FI_MR_CACHE_MONITOR", "disabled"},
	// Removing a lost peer's address should close its connection.
	{"FI_AV_REMOVE_CLEANUP", "1"},
	// Over tcp, rxm would clear 70 MB of receive buffers for each endpoint.
	{"FI_OFI_RXM_MSG_RX_SIZE", "128"},
	// The sockets provider connects inside a send, and would block it for over a minute.
	{"FI_SOCKETS_CONN_TIMEOUT", "200"},
	{"FI_SOCKETS_MAX_CONN_RETRY", "1"},
};

static const char *link_library(const char *path)
{
	if (!(lib.handle = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
		return dlerror();
	// The versions fix the layout of the structures, whichever library is found.
	if (!(lib.version = dlvsym(lib.handle, "fi_version", "FABRIC_1.0")) ||
	    !(lib.strerror = dlvsym(lib.handle, "fi_strerror", "FABRIC_1.0")) ||
	    !(lib.fabric = dlvsym(lib.handle, "fi_fabric", "FABRIC_1.1")) ||
	    !(lib.getinfo = dlvsym(lib.handle, "fi_getinfo", "FABRIC_1.3")) ||
	    !(lib.freeinfo = dlvsym(lib.handle, "fi_freeinfo", "FABRIC_1.3")) ||
	    !(lib.dupinfo = dlvsym(lib.handle, "fi_dupinfo", "FABRIC_1.3")))
		return dlerror();
	lib.api = lib.version() < NEWEST_API ? lib.version() : NEWEST_API;
	xf_free_list(xf_list("xfab-no-such-provider")); // the first call loads the providers
	return NULL;
}

const char *xf_load(const char *path)
{
	static struct sigaction before[NSIG];
	static char why[512];
	// A library that is loaded already may have read its settings.
	const char *count = getenv("FI_MR_CACHE_MAX_COUNT");
	lib.caches = count ? strcmp(count, "0") != 0 : dlopen(path, RTLD_LAZY | RTLD_NOLOAD) != NULL;
	for (size_t i = 0; i < sizeof environment / sizeof *environment; i++)
		setenv(environment[i][0], environment[i][1], 0);
	for (int sig = 1; sig < NSIG; sig++)
		sigaction(sig, NULL, &before[sig]);

	const char *failed = link_library(path);
	if (failed)
		snprintf(why, sizeof why, "%s", failed);

	// Whatever else replaced a handler of Go's has it taken away again.
	for (int sig = 1; sig < NSIG; sig++) {
		struct sigaction after;
		if (before[sig].sa_flags & SA_ONSTACK && !sigaction(sig, NULL, &after) &&
		    after.sa_sigaction != before[sig].sa_sigaction)
			sigaction(sig, &before[sig], NULL);
	}
	return failed ? why : NULL;
}

const char *xf_path(void)
{
	Dl_info where;
	return dladdr(lib.getinfo, &where) ? where.dli_fname : "";
}

bool xf_caches(void) { return lib.caches; }

uint32_t xf_version(void) { return lib.version(); }

const char *xf_strerror(int err) { return lib.strerror(err); }

struct fi_info *xf_list(const char *provider)
{
	struct fi_info *list = NULL, *hints = lib.dupinfo(NULL);
	if (!hints)
		return NULL;
	hints->mode = ~0ULL;
	hints->domain_attr->mr_mode = ~3; // every mode bit, and neither of the old modes
	hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
	if (lib.getinfo(lib.api, NULL, NULL, 0, provider ? hints : NULL, &list))
		list = NULL;
	lib.freeinfo(hints);
	return list;
}

void xf_free_list(struct fi_info *list)
{
	if (list)
		lib.freeinfo(list);
}

// The gni provider crashes on a cookie that the node was not given, so uGNI is asked first.
bool xf_cookie_granted(uint32_t cookie)
{
	int (*get_ptag)(uint32_t device, uint32_t cookie, uint8_t *ptag) = dlsym(lib.handle, "GNI_GetPtag");
	uint8_t ptag;
	return !get_ptag || get_ptag(0, cookie, &ptag) == 0;
}

static int find(struct xf_endpoint *e, const struct xf_request *r)
{
	struct fi_info *hints = lib.dupinfo(NULL);
	if (!hints)
		return -FI_ENOMEM;
	hints->caps = FI_MSG | FI_RMA | FI_ATOMIC;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	// gni drops this flag from a single call, and takes it only here.
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	hints->fabric_attr->prov_name = strdup(r->provider);
	hints->domain_attr->name = r->domain ? strdup(r->domain) : NULL;
	hints->domain_attr->threading = r->registers ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
	// cxi reuses the keys that it chooses, so a stale one could match a new region.
	hints->domain_attr->mr_mode =
		r->basic ? MR_BASIC
			 : (r->registers ? FI_MR_LOCAL : 0) | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT |
				   (r->cxi ? 0 : FI_MR_PROV_KEY);
	int err = lib.getinfo(lib.api, r->node, r->node ? "0" : NULL, r->node ? FI_SOURCE | FI_NUMERICHOST : 0, hints, &e->info);
	lib.freeinfo(hints);
	if (err) {
		e->info = NULL;
		return err;
	}
	e->virtual_addresses = e->info->domain_attr->mr_mode & (MR_BASIC | FI_MR_VIRT_ADDR);
	return 0;
}

static int set_auth_key(struct xf_endpoint *e, const void *key, size_t size)
{
	struct fi_domain_attr *attr = e->info->domain_attr;
	free(attr->auth_key);
	if (!(attr->auth_key = malloc(size)))
		return -FI_ENOMEM;
	memcpy(attr->auth_key, key, attr->auth_key_size = size);
	return 0;
}

// The structures are those of fi_ext_gni.h and fi_cxi_ext.h, which few hosts have.
static int authorize(struct xf_endpoint *e, struct xf_request *r)
{
	if (!r->cxi) {
		struct { uint32_t type, cookie; } key = {0, r->cookie}; // GNIX_AKT_RAW
		return r->has_cookie ? set_auth_key(e, &key, sizeof key) : 0;
	}
	bool chosen = r->cookie || r->service;
	const struct { uint32_t version, address, service, vni; } *job = e->info->nic ? e->info->nic->prov_attr : NULL;
	if (job) {
		r->cookie = r->cookie ? r->cookie : job->vni;
		r->service = r->service ? r->service : job->service;
	}
	struct { uint32_t service; uint16_t vni, padding; } key = {r->service, r->cookie, 0};
	return chosen ? set_auth_key(e, &key, sizeof key) : 0;
}

// gni's cache would keep a closed region open to peers, and outlive pages that
// Go has returned. The names are those of fi_ext_gni.h, which few hosts have.
static int disable_gni_cache(struct xf_endpoint *e)
{
	enum { GNI_MR_CACHE_LAZY_DEREG = 14, GNI_MR_CACHE = 15 };
	struct {
		int (*set_val)(struct fid *fid, int which, void *value);
	} *ops;
	int32_t off = 0;
	const char *none = "none";
	int err = fi_open_ops(&e->domain->fid, "domain ops 1", 0, (void **)&ops, NULL);
	if (!err)
		err = ops->set_val(&e->domain->fid, GNI_MR_CACHE_LAZY_DEREG, &off);
	return err ? err : ops->set_val(&e->domain->fid, GNI_MR_CACHE, &none);
}

static int open_cq(struct xf_endpoint *e, const struct xf_request *r)
{
	struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_MSG, .size = r->cq_size, .wait_obj = FI_WAIT_FD};
	if (r->wait_fd && !fi_cq_open(e->domain, &attr, &e->cq, NULL)) {
		if (fi_control(&e->cq->fid, FI_GETWAIT, &e->wait_fd))
			e->wait_fd = -1;
		return 0;
	}
	attr.wait_obj = FI_WAIT_NONE;
	return fi_cq_open(e->domain, &attr, &e->cq, NULL);
}

#define STEP(name, call)            \
	do {                        \
		e->step = name;     \
		int err = call;     \
		if (err)            \
			return err; \
	} while (0)

int xf_open(struct xf_endpoint *e, struct xf_request *r)
{
	// gni's table would give a peer that comes back a second connection.
	struct fi_av_attr av = {.type = r->gni ? FI_AV_MAP : FI_AV_TABLE};
	e->wait_fd = -1;
	STEP("fi_getinfo", find(e, r));
	STEP("fi_getinfo", authorize(e, r));
	STEP("fi_fabric", lib.fabric(e->info->fabric_attr, &e->fabric, NULL));
	STEP("fi_domain", fi_domain(e->fabric, e->info, &e->domain, NULL));
	if (r->gni)
		STEP("fi_open_ops", disable_gni_cache(e));
	STEP("fi_av_open", fi_av_open(e->domain, &av, &e->av, NULL));
	STEP("fi_cq_open", open_cq(e, r));
	STEP("fi_endpoint", fi_endpoint(e->domain, e->info, &e->ep, NULL));
	STEP("fi_ep_bind", fi_ep_bind(e->ep, &e->av->fid, 0));
	STEP("fi_ep_bind", fi_ep_bind(e->ep, &e->cq->fid, FI_TRANSMIT | FI_RECV));
	if (r->efa) { // without a queue to report to, it aborts when a packet of its own fails
		STEP("fi_eq_open", fi_eq_open(e->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_NONE}, &e->eq, NULL));
		STEP("fi_ep_bind", fi_ep_bind(e->ep, &e->eq->fid, 0));
	}
	STEP("fi_enable", fi_enable(e->ep));
	return 0;
}

#define CLOSE(object)                                                  \
	do {                                                           \
		int failed = (object) ? fi_close(&(object)->fid) : 0;  \
		err = err ? err : failed;                              \
		(object) = NULL;                                       \
	} while (0)

int xf_close_endpoint(struct xf_endpoint *e)
{
	int err = 0;
	CLOSE(e->ep);
	return err;
}

int xf_close(struct xf_endpoint *e)
{
	int err = xf_close_endpoint(e);
	CLOSE(e->cq);
	CLOSE(e->eq);
	CLOSE(e->av);
	CLOSE(e->domain);
	CLOSE(e->fabric);
	xf_free_list(e->info);
	return err;
}

int xf_name(struct xf_endpoint *e, void *name, size_t size)
{
	int err = fi_getname(&e->ep->fid, name, &size);
	return err ? err : (int)size;
}

int xf_insert(struct xf_endpoint *e, const void *name, fi_addr_t *addr)
{
	*addr = FI_ADDR_NOTAVAIL;
	int n = fi_av_insert(e->av, name, 1, addr, 0, NULL);
	if (n < 0)
		return n;
	return n == 1 && *addr != FI_ADDR_NOTAVAIL ? 0 : -FI_EADDRNOTAVAIL;
}

int xf_remove(struct xf_endpoint *e, fi_addr_t addr) { return fi_av_remove(e->av, &addr, 1, 0); }

int xf_register(struct xf_endpoint *e, uintptr_t start, size_t len, uint64_t access, uint64_t key, struct xf_memory *m)
{
	int err = fi_mr_reg(e->domain, (void *)start, len, access, 0, key, 0, &m->mr, NULL);
	if (err)
		return err;
	if (e->info->domain_attr->mr_mode & FI_MR_ENDPOINT && access & (FI_REMOTE_READ | FI_REMOTE_WRITE)) {
		if ((err = fi_mr_bind(m->mr, &e->ep->fid, 0)) || (err = fi_mr_enable(m->mr))) {
			fi_close(&m->mr->fid);
			return err;
		}
	}
	m->desc = fi_mr_desc(m->mr);
	m->key = fi_mr_key(m->mr);
	return 0;
}

int xf_deregister(struct fid_mr *mr) { return fi_close(&mr->fid); }

int xf_post(uintptr_t endpoint, enum xf_verb verb, uintptr_t context, uintptr_t buf, size_t len, uintptr_t desc,
	    fi_addr_t peer, uint64_t addr, uint64_t key)
{
	struct xf_endpoint *e = (struct xf_endpoint *)endpoint;
	void *c = (void *)context, *d = (void *)desc;
	uint64_t *word = (uint64_t *)buf;
	switch (verb) {
	case XF_SEND: {
		// fi_send would ask for delivery, as writes do, and cost an answer.
		struct iovec iov = {.iov_base = word, .iov_len = len};
		struct fi_msg msg = {.msg_iov = &iov, .desc = &d, .iov_count = 1, .addr = peer, .context = c};
		return fi_sendmsg(e->ep, &msg, FI_COMPLETION | FI_INJECT_COMPLETE);
	}
	case XF_RECV:
		return fi_recv(e->ep, word, len, d, FI_ADDR_UNSPEC, c);
	case XF_WRITE:
		return fi_write(e->ep, word, len, d, peer, addr, key, c);
	case XF_READ:
		return fi_read(e->ep, word, len, d, peer, addr, key, c);
	case XF_FETCH_ADD:
		return fi_fetch_atomic(e->ep, word, 1, d, word + 2, d, peer, addr, key, FI_UINT64, FI_SUM, c);
	case XF_COMPARE_SWAP:
		return fi_compare_atomic(e->ep, word, 1, d, word + 1, d, word + 2, d, peer, addr, key, FI_UINT64, FI_CSWAP, c);
	}
	return -FI_EINVAL;
}

static int poll_error(struct xf_endpoint *e)
{
	union {
		struct fi_cq_err_entry entry;
		char newer[256]; // later libraries have more fields than the headers
	} u;
	memset(&u, 0, sizeof u);
	int n = fi_cq_readerr(e->cq, &u.entry, 0);
	if (n != 1)
		return n == -FI_EAGAIN ? 0 : n;
	const char *detail = NULL;
	char text[XF_TEXT] = "";
	if (u.entry.prov_errno && abs(u.entry.prov_errno) != abs(u.entry.err))
		detail = fi_cq_strerror(e->cq, u.entry.prov_errno, u.entry.err_data, text, sizeof text - 1);
	snprintf(e->detail, sizeof e->detail, "%s", detail ? detail : "");
	e->done[0] = (struct xf_completion){(uintptr_t)u.entry.op_context, 0, u.entry.err ? abs(u.entry.err) : FI_EOTHER};
	return 1;
}

int xf_poll(uintptr_t endpoint)
{
	struct xf_endpoint *e = (struct xf_endpoint *)endpoint;
	struct fi_cq_msg_entry entries[XF_BATCH];
	int n = fi_cq_read(e->cq, entries, XF_BATCH);
	if (n == -FI_EAVAIL)
		return poll_error(e);
	for (int i = 0; i < n; i++)
		e->done[i] = (struct xf_completion){(uintptr_t)entries[i].op_context, entries[i].len, 0};
	return n == -FI_EAGAIN || n == -FI_EINTR ? 0 : n;
}

int xf_event(uintptr_t endpoint)
{
	struct xf_endpoint *e = (struct xf_endpoint *)endpoint;
	struct fi_eq_err_entry entry = {0};
	if (fi_eq_readerr(e->eq, &entry, 0) <= 0)
		return 0;
	return entry.err ? -abs(entry.err) : -FI_EOTHER;
}

void xf_cancel(struct xf_endpoint *e, uintptr_t context) { fi_cancel(&e->ep->fid, (void *)context); }

int xf_trywait(struct xf_endpoint *e)
{
	struct fid *cq = &e->cq->fid;
	return fi_trywait(e->fabric, &cq, 1);
}
