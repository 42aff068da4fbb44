//go:build provider

// The descriptors and their control calls, each passed on to exports.go.

#include <arpa/inet.h>
#include <stdio.h>

#include "_cgo_export.h"

static int close_object(struct fid *fid)
{
	int err = GO(xfabClose(HANDLE(fid)));
	if (!err) {
		fi_freeinfo(OBJECT(fid)->info);
		free(fid);
	}
	return err;
}

static int bind_object(struct fid *fid, struct fid *to, uint64_t flags)
{
	if (!to || to->ops != fid->ops)
		return -FI_EINVAL;
	int err = GO(xfabBind(HANDLE(fid), HANDLE(to), flags));
	if (!err && to->fclass == FI_CLASS_CQ) {
		uint64_t forced = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
		if (flags & FI_TRANSMIT)
			OBJECT(fid)->tx.forced = forced;
		if (flags & FI_RECV)
			OBJECT(fid)->rx.forced = forced;
	}
	return err;
}

static int default_flags(struct xfab_object *ep, uint64_t *flags, bool set)
{
	if (!flags || !(*flags & FI_TRANSMIT) == !(*flags & FI_RECV))
		return -FI_EINVAL;
	bool tx = *flags & FI_TRANSMIT;
	uint64_t *defaults = tx ? &ep->tx.defaults : &ep->rx.defaults;
	uint64_t wanted = *flags & ~(FI_TRANSMIT | FI_RECV);
	if (!set)
		*flags = *defaults;
	else if (wanted & ~(tx ? XFAB_TX_FLAGS : XFAB_RX_FLAGS))
		return -FI_EBADFLAGS;
	else
		*defaults = wanted;
	return 0;
}

static int control_object(struct fid *fid, int command, void *arg)
{
	if (fid->fclass == FI_CLASS_EP && command == FI_ENABLE)
		return GO(xfabEnable(HANDLE(fid)));
	if (fid->fclass == FI_CLASS_EP && (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG))
		return default_flags(OBJECT(fid), arg, command == FI_SETOPSFLAG);
	if (fid->fclass == FI_CLASS_MR && command == FI_ENABLE)
		return 0;
	if (command == FI_GETWAIT || command == FI_GETWAITOBJ)
		return xfab_get_wait(fid, command, arg);
	return -FI_ENOSYS;
}

struct fi_ops xfab_object_ops = {
	.size = sizeof xfab_object_ops, .close = close_object, .bind = bind_object, .control = control_object,
	.ops_open = NOSYS,
};

// Address vectors.

static int av_insert(struct fid_av *av, const void *addrs, size_t count, fi_addr_t *out, uint64_t flags, void *context)
{
	if (flags & ~(FI_MORE | FI_SYNC_ERR))
		return -FI_EBADFLAGS;
	return GO(xfabInsert(HANDLE(av), (void *)addrs, count, out, flags & FI_SYNC_ERR ? context : NULL));
}

static int av_insertsvc(struct fid_av *av, const char *node, const char *service, fi_addr_t *out, uint64_t flags,
			void *context)
{
	xfab_address address = {.in6 = {0}}; // if it stays so, av_insert reports it
	xfab_resolve(node, service, GO(xfabFamily(HANDLE(av))), 0, &address);
	return av_insert(av, &address, 1, out, flags, context);
}

static int av_remove(struct fid_av *av, fi_addr_t *addrs, size_t count, uint64_t flags)
{
	return flags ? -FI_EBADFLAGS : GO(xfabRemove(HANDLE(av), addrs, count));
}

static int av_lookup(struct fid_av *av, fi_addr_t addr, void *out, size_t *len)
{
	return GO(xfabLookup(HANDLE(av), addr, out, len));
}

static const char *av_straddr(struct fid_av *av, const void *addr, char *buf, size_t *len)
{
	const xfab_address *a = addr;
	char host[INET6_ADDRSTRLEN];
	if (a && a->any.sa_family == AF_INET)
		*len = 1 + snprintf(buf, *len, "fi_sockaddr_in://%s:%d",
				    inet_ntop(AF_INET, &a->in.sin_addr, host, sizeof host), ntohs(a->in.sin_port));
	else if (a && a->any.sa_family == AF_INET6)
		*len = 1 + snprintf(buf, *len, "fi_sockaddr_in6://[%s]:%d",
				    inet_ntop(AF_INET6, &a->in6.sin6_addr, host, sizeof host), ntohs(a->in6.sin6_port));
	else
		*len = 1 + snprintf(buf, *len, "(not an IP address)");
	return buf;
}

static struct fi_ops_av av_ops = {
	.size = sizeof av_ops, .insert = av_insert, .insertsvc = av_insertsvc, .insertsym = NOSYS,
	.remove = av_remove, .lookup = av_lookup, .straddr = av_straddr, .av_set = NOSYS,
};

static int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context)
{
	if (!attr)
		return -FI_EINVAL;
	if (attr->name || attr->rx_ctx_bits || attr->flags & ~FI_SYMMETRIC)
		return -FI_ENOSYS;
	OPEN(FI_CLASS_AV, xfabOpenAV(o, HANDLE(domain)));
	if (attr->type == FI_AV_UNSPEC)
		attr->type = FI_AV_TABLE;
	o->av.ops = &av_ops;
	*av = &o->av;
	return 0;
}

// Endpoints, active and passive.

static ssize_t ep_cancel(fid_t fid, void *context)
{
	return fid->fclass == FI_CLASS_EP ? GO(xfabCancel(HANDLE(fid), (uintptr_t)context)) : -FI_EINVAL;
}

static bool is_min_multi_recv(fid_t fid, int level, int name)
{
	return fid->fclass == FI_CLASS_EP && level == FI_OPT_ENDPOINT && name == FI_OPT_MIN_MULTI_RECV;
}

static int ep_getopt(fid_t fid, int level, int name, void *value, size_t *len)
{
	ssize_t size = -FI_ENOPROTOOPT;
	if (is_min_multi_recv(fid, level, name))
		size = GO(xfabMinMultiRecv(HANDLE(fid), -1));
	else if (level == FI_OPT_ENDPOINT && name == FI_OPT_CM_DATA_SIZE)
		size = XFAB_CM_DATA_SIZE;
	if (size < 0)
		return size;
	bool fits = *len >= sizeof size;
	*len = sizeof size;
	if (fits)
		*(size_t *)value = size;
	return fits ? 0 : -FI_ETOOSMALL;
}

static int ep_setopt(fid_t fid, int level, int name, const void *value, size_t len)
{
	if (!is_min_multi_recv(fid, level, name))
		return -FI_ENOPROTOOPT;
	if (!value || len != sizeof(size_t) || *(const size_t *)value > XFAB_MAX_SIZE)
		return -FI_EINVAL;
	ssize_t size = GO(xfabMinMultiRecv(HANDLE(fid), *(const size_t *)value));
	return size < 0 ? size : 0;
}

static struct fi_ops_ep ep_ops = {
	.size = sizeof ep_ops, .cancel = ep_cancel, .getopt = ep_getopt, .setopt = ep_setopt,
	.tx_ctx = NOSYS, .rx_ctx = NOSYS, .rx_size_left = NOSYS, .tx_size_left = NOSYS,
};

static int cm_getname(fid_t fid, void *addr, size_t *len) { return GO(xfabName(HANDLE(fid), false, addr, len)); }

static int cm_setname(fid_t pep, void *addr, size_t len)
{
	struct fi_info *pattern = OBJECT(pep)->info;
	int family = pattern->addr_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
	if (!addr || len != xfab_address_size(family) || ((struct sockaddr *)addr)->sa_family != family)
		return -FI_EINVAL;
	int err = GO(xfabSetName(HANDLE(pep), addr, len));
	if (!err && pattern->src_addrlen == len)
		memcpy(pattern->src_addr, addr, len);
	return err;
}

static int cm_getpeer(struct fid_ep *ep, void *addr, size_t *len) { return GO(xfabName(HANDLE(ep), true, addr, len)); }

static int cm_connect(struct fid_ep *ep, const void *addr, const void *data, size_t len)
{
	size_t size = addr ? xfab_address_size(((const struct sockaddr *)addr)->sa_family) : 0;
	return addr && !size ? -FI_EINVAL : GO(xfabConnect(HANDLE(ep), (void *)addr, size, (void *)data, len));
}

static int cm_listen(struct fid_pep *pep) { return GO(xfabListen(HANDLE(pep))); }

static int cm_accept(struct fid_ep *ep, const void *data, size_t len)
{
	return GO(xfabAccept(HANDLE(ep), (void *)data, len));
}

static int cm_reject(struct fid_pep *pep, fid_t request, const void *data, size_t len)
{
	return GO(xfabReject((uintptr_t)request, (void *)data, len));
}

static int cm_shutdown(struct fid_ep *ep, uint64_t flags) { return GO(xfabShutdown(HANDLE(ep))); }

static struct fi_ops_cm ep_cm_ops = {
	.size = sizeof ep_cm_ops, .getname = cm_getname, .getpeer = cm_getpeer, .connect = cm_connect,
	.accept = cm_accept, .shutdown = cm_shutdown, .setname = NOSYS, .listen = NOSYS, .reject = NOSYS, .join = NOSYS,
};

static struct fi_ops_cm pep_cm_ops = {
	.size = sizeof pep_cm_ops, .getname = cm_getname, .listen = cm_listen, .reject = cm_reject,
	.setname = cm_setname, .getpeer = NOSYS, .connect = NOSYS, .accept = NOSYS, .shutdown = NOSYS, .join = NOSYS,
};

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
	if (!info || !info->ep_attr)
		return -FI_EINVAL;
	if (info->ep_attr->type != FI_EP_RDM && info->ep_attr->type != FI_EP_MSG)
		return -FI_ENOSYS;
	OPEN(FI_CLASS_EP, xfabOpenEndpoint(o, HANDLE(domain), info, info->ep_attr->type == FI_EP_MSG));
	o->tx.defaults = info->tx_attr ? info->tx_attr->op_flags : 0;
	o->rx.defaults = info->rx_attr ? info->rx_attr->op_flags : 0;
	o->ep.ops = &ep_ops;
	o->ep.cm = &ep_cm_ops;
	xfab_set_transfer_ops(&o->ep);
	*ep = &o->ep;
	return 0;
}

static int pep_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **pep, void *context)
{
	if (!info || !info->ep_attr || info->ep_attr->type != FI_EP_MSG)
		return -FI_EINVAL;
	OPEN(FI_CLASS_PEP, xfabOpenListener(o, HANDLE(fabric), info));
	if (!(o->info = xfab_copy_info(info))) {
		close_object(&o->fid);
		return -FI_EINVAL;
	}
	o->pep.ops = &ep_ops;
	o->pep.cm = &pep_cm_ops;
	*pep = &o->pep;
	return 0;
}

// Memory regions.

static int mr_reg(struct fid *domain, const void *buf, size_t len, uint64_t access, uint64_t offset, uint64_t key,
		  uint64_t flags, struct fid_mr **mr, void *context)
{
	if (flags)
		return -FI_EBADFLAGS;
	if (offset || (len && !buf) || len > PTRDIFF_MAX)
		return -FI_EINVAL;
	OPEN(FI_CLASS_MR, xfabRegister(o, HANDLE(domain), len ? (void *)buf : NULL, len, access, &key));
	o->mr.key = key;
	*mr = &o->mr;
	return 0;
}

static int mr_regv(struct fid *domain, const struct iovec *iov, size_t count, uint64_t access, uint64_t offset,
		   uint64_t key, uint64_t flags, struct fid_mr **mr, void *context)
{
	if (!iov || count != 1)
		return -FI_EINVAL;
	return mr_reg(domain, iov->iov_base, iov->iov_len, access, offset, key, flags, mr, context);
}

static int mr_regattr(struct fid *domain, const struct fi_mr_attr *a, uint64_t flags, struct fid_mr **mr)
{
	if (!a)
		return -FI_EINVAL;
	return mr_regv(domain, a->mr_iov, a->iov_count, a->access, a->offset, a->requested_key, flags, mr, a->context);
}

static struct fi_ops_mr mr_ops = {.size = sizeof mr_ops, .reg = mr_reg, .regv = mr_regv, .regattr = mr_regattr};

// Domains and fabrics.

static struct fi_ops_domain domain_ops = {
	.size = sizeof domain_ops, .av_open = av_open, .cq_open = xfab_cq_open, .endpoint = ep_open,
	.query_atomic = xfab_query_atomic, .scalable_ep = NOSYS, .cntr_open = xfab_cntr_open, .poll_open = xfab_poll_open,
	.stx_ctx = NOSYS, .srx_ctx = NOSYS, .query_collective = NOSYS,
};

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	if (!info || !info->domain_attr)
		return -FI_EINVAL;
	OPEN(FI_CLASS_DOMAIN, xfabOpenDomain(o, HANDLE(fabric), info));
	o->api_version = fabric->api_version;
	o->domain.ops = &domain_ops;
	o->domain.mr = &mr_ops;
	*domain = &o->domain;
	return 0;
}

static struct fi_ops_fabric fabric_ops = {
	.size = sizeof fabric_ops, .domain = domain_open, .passive_ep = pep_open, .eq_open = xfab_eq_open,
	.wait_open = NOSYS, .trywait = xfab_trywait,
};

int xfab_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	OPEN(FI_CLASS_FABRIC, xfabOpenFabric(o));
	o->fabric.ops = &fabric_ops;
	o->fabric.api_version = attr->api_version;
	*fabric = &o->fabric;
	return 0;
}
