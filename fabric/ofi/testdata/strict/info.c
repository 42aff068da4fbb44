// The providers on offer.

#include "strict.h"

static const struct persona personas[] = {
	{"gni", 48, BASIC_BITS},
	{"cxi", 48, FI_MR_ENDPOINT | FI_MR_ALLOCATED},
	{"efa", 32, FI_MR_LOCAL | BASIC_BITS},
};
const struct persona *const gni = &personas[0], *const cxi = &personas[1], *const efa = &personas[2];

void *library;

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

const struct persona *persona(const char *name)
{
	for (size_t i = 0; i < sizeof personas / sizeof *personas; i++)
		if (name && !strcmp(name, personas[i].name))
			return &personas[i];
	return NULL;
}

int real_getinfo(const struct persona *is, struct fi_info **info)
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

static int keep(struct fid *fid) { return 0; }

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
		RULE(!hints->caps || is != cxi || !(offered & FI_MR_PROV_KEY), "cxi's own keys are declined, since it reuses them");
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
	if (is == cxi) {
		static uint32_t attr[] = {1, 0, JOB_SERVICE, JOB_VNI}; // struct cxip_nic_attr
		static struct fi_ops ops = {sizeof ops, .close = keep};
		static struct fid_nic nic = {{FI_CLASS_NIC, NULL, &ops}, .prov_attr = attr};
		i->nic = &nic;
	}
	return 0;
}
