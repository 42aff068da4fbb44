// A stand-in for libfabric, for tests alone. It offers a provider "gni" that is
// the real tcp;ofi_rxm under the rules of libfabric 1.20's prov/gni, and "cxi"
// and "efa", which follow those of libfabric 2.6 where they differ from it.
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
	JOB_VNI = 100,
	JOB_SERVICE = 5,
	UNGRANTED_COOKIE = 0xbad, // and VNI
	EFA_PACKET = 8192,        // what surely fits the device's MTU
};

#define BASIC_BITS (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define OP_FLAGS (FI_INJECT | FI_COMPLETION | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define SEND_FLAGS (FI_COMPLETION | FI_MORE | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_FENCE)

struct persona {
	const char *name;
	size_t address_size;
	int mr_mode;
};

extern const struct persona *const gni, *const cxi, *const efa;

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
	struct fid_eq eq;
	struct fi_info *real_info;
	const struct persona *is;
	uint32_t cookie; // or VNI
	bool lazy, delivery, enabled;
	bool lingers; // gni: operations have outlived the endpoint's close
	bool has_eq, replied, eq_error;
	unsigned seed;
	_Atomic int registrations;
	int sending, receiving;
	struct { bool used; uint32_t cookie; fi_addr_t real; int stuck; } peers[PEERS];
	void *receives[QUEUE], *unsent[QUEUE], *cancelled[2 * QUEUE]; // contexts
	struct access delayed[QUEUE];
	struct fi_cq_msg_entry held[2 * QUEUE];
	int delays, holds, unsents, cancels;
};

struct memory {
	struct fid_mr mr, *real;
	struct world *w;
	char *start;
	size_t len;
	bool local, bound;
};

#define WORLD(pointer, member) container_of(pointer, struct world, member)

#define REAL(name, version) ((__typeof__(name) *)dlvsym(library, #name, version))

// Our addresses are large numbers, so that none is valid by accident.
#define FIRST_PEER 0x7700000000ULL

extern void *library;
extern struct fi_ops_mr mr_ops;
extern struct fi_ops_av av_ops;
extern struct fi_ops_cm cm_ops;
extern struct fi_ops_ep ep_ops;
extern struct fi_ops_msg msg_ops;
extern struct fi_ops_rma rma_ops;
extern struct fi_ops_atomic atomic_ops;
extern struct fi_ops_cq cq_ops;
extern struct fi_ops_eq eq_ops;

const struct persona *persona(const char *name);
int real_getinfo(const struct persona *is, struct fi_info **info);
void check_local(struct world *w, const void *buf, size_t len, struct memory *m);
fi_addr_t lookup(struct world *w, fi_addr_t addr);
bool shares_cookie(struct world *w, fi_addr_t addr);
