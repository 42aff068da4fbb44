//go:build ofi && linux && cgo

// libfabric's calls are inline functions and take nested structures. These
// wrappers flatten them, so that each costs Go one call and no allocation.
// Memory is passed as integers: it is C's, or pinned by the caller.

#ifndef XFAB_OFI_SHIM_H
#define XFAB_OFI_SHIM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>

enum { XF_BATCH = 64, XF_TEXT = 160 };

enum xf_verb { XF_SEND, XF_RECV, XF_WRITE, XF_READ, XF_FETCH_ADD, XF_COMPARE_SWAP };

struct xf_request {
	const char *provider;
	const char *domain; // or NULL for any
	const char *node;   // the IP address to bind, or NULL
	bool basic;         // ask for FI_MR_BASIC
	bool wait_fd;       // try for a wait descriptor
	bool registers;     // memory is registered, beside other calls
	bool gni, cxi, efa;
	bool has_cookie;
	uint32_t cookie, service; // for cxi, a VNI and its service; xf_open fills in one that is 0
	size_t cq_size;
};

struct xf_completion {
	uintptr_t context;
	size_t len;
	int err; // a positive error number, or 0
};

struct xf_endpoint {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_eq *eq; // efa's alone
	struct fid_ep *ep;
	int wait_fd; // or -1
	bool virtual_addresses;
	const char *step; // the call at which xf_open failed
	struct xf_completion done[XF_BATCH];
	char detail[XF_TEXT]; // the provider's words for a completion's error
};

// xf_load returns NULL, or why the library could not be loaded.
const char *xf_load(const char *path);
const char *xf_path(void);
bool xf_caches(void);
uint32_t xf_version(void);
const char *xf_strerror(int err);
// xf_list returns everything that a provider, or with NULL any, offers on this host.
struct fi_info *xf_list(const char *provider);
void xf_free_list(struct fi_info *list);
bool xf_cookie_granted(uint32_t cookie);

// The rest return 0 or a count, or a negative error number.
int xf_open(struct xf_endpoint *e, struct xf_request *r);
int xf_close_endpoint(struct xf_endpoint *e);
int xf_close(struct xf_endpoint *e);
int xf_name(struct xf_endpoint *e, void *name, size_t size);
int xf_insert(struct xf_endpoint *e, const void *name, fi_addr_t *addr);
int xf_remove(struct xf_endpoint *e, fi_addr_t addr);

struct xf_memory {
	struct fid_mr *mr;
	void *desc;
	uint64_t key;
};

int xf_register(struct xf_endpoint *e, uintptr_t start, size_t len, uint64_t access, uint64_t key, struct xf_memory *m);
int xf_deregister(struct fid_mr *mr);

// An atomic's buf holds three words: the operand, the value expected, the result.
int xf_post(uintptr_t endpoint, enum xf_verb verb, uintptr_t context, uintptr_t buf, size_t len, uintptr_t desc,
	    fi_addr_t peer, uint64_t addr, uint64_t key);
// xf_poll fills the endpoint's done.
int xf_poll(uintptr_t endpoint);
// xf_event returns the next error of the event queue, or 0.
int xf_event(uintptr_t endpoint);
void xf_cancel(struct xf_endpoint *e, uintptr_t context);
int xf_trywait(struct xf_endpoint *e);

#endif
