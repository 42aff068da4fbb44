// Opening and closing.

#include "strict.h"

static int object_close(struct fid *fid)
{
	struct world *w = fid->context;
	switch (fid->fclass) {
	case FI_CLASS_EQ:
		return 0;
	case FI_CLASS_EP:
		// Every request holds a reference, and gnix_ep_close drops only its own.
		RULE(w->is != gni || !w->receiving, "receives are cancelled, since they hold the endpoint");
		RULE(w->is != gni || !(w->delays + w->unsents), "operations that have not begun are cancelled");
		w->lingers = w->is == gni && w->sending;
		return fi_close(&w->real_ep->fid);
	case FI_CLASS_CQ:
		return fi_close(&w->real_cq->fid);
	case FI_CLASS_AV:
		return fi_close(&w->real_av->fid);
	case FI_CLASS_DOMAIN:
		if (w->lingers)
			return 0;
		RULE(!w->registrations, "memory is closed before its domain");
		return fi_close(&w->real_domain->fid);
	}
	if (w->lingers)
		return 0;
	int err = fi_close(&w->real_fabric->fid);
	fi_freeinfo(w->real_info);
	free(w);
	return err;
}

static int ep_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct world *w = fid->context;
	if (to == &w->eq.fid) {
		w->has_eq = true;
		return 0;
	}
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
	struct world *w = WORLD(domain, domain);
	RULE(!attr->name && !(attr->flags & FI_EVENT), "an address vector has no name and no events");
	w->av = (struct fid_av){object(w, FI_CLASS_AV), &av_ops};
	*av = &w->av;
	return fi_av_open(w->real_domain, attr, &w->real_av, NULL);
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context)
{
	struct world *w = WORLD(domain, domain);
	RULE(attr->wait_obj != FI_WAIT_FD && attr->format == FI_CQ_FORMAT_MSG, "there is no wait descriptor");
	w->cq = (struct fid_cq){object(w, FI_CLASS_CQ), &cq_ops};
	*cq = &w->cq;
	return fi_cq_open(w->real_domain, attr, &w->real_cq, NULL);
}

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
	struct world *w = WORLD(domain, domain);
	w->delivery = info->tx_attr->op_flags & FI_DELIVERY_COMPLETE;
	w->ep = (struct fid_ep){object(w, FI_CLASS_EP), .ops = &ep_ops, .cm = &cm_ops, .msg = &msg_ops, .rma = &rma_ops, .atomic = &atomic_ops};
	*ep = &w->ep;
	return fi_endpoint(w->real_domain, w->real_info, &w->real_ep, NULL);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	static struct fi_ops_domain ops = {sizeof ops, .av_open = av_open, .cq_open = cq_open, .endpoint = ep_open};
	struct world *w = WORLD(fabric, fabric);
	const uint32_t *key = (uint32_t *)info->domain_attr->auth_key;
	RULE(!key || (w->is != efa && info->domain_attr->auth_key_size == 8), "an auth_key has 8 bytes");
	if (w->is == cxi) { // struct cxi_auth_key
		w->cookie = key ? *(uint16_t *)&key[1] : JOB_VNI;
		if (key && (key[0] != JOB_SERVICE || w->cookie == UNGRANTED_COOKIE))
			return -FI_EINVAL;
	} else {
		RULE(!key || key[0] == 0, "an auth_key is the type 0 and a cookie");
		w->cookie = key ? key[1] : JOB_COOKIE;
	}
	RULE(w->cookie != UNGRANTED_COOKIE, "the cookie was given to the job");
	w->lazy = w->is == gni;
	w->domain = (struct fid_domain){object(w, FI_CLASS_DOMAIN), &ops, &mr_ops};
	*domain = &w->domain;
	return fi_domain(w->real_fabric, w->real_info, &w->real_domain, NULL);
}

static int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context)
{
	struct world *w = WORLD(fabric, fabric);
	w->eq = (struct fid_eq){object(w, FI_CLASS_EQ), &eq_ops};
	*eq = &w->eq;
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static struct fi_ops_fabric ops = {sizeof ops, .domain = domain_open, .eq_open = eq_open};
	struct world *w = calloc(1, sizeof *w);
	w->is = persona(attr->prov_name);
	w->seed = 1;
	w->fabric = (struct fid_fabric){object(w, FI_CLASS_FABRIC), &ops};
	*fabric = &w->fabric;
	int err = real_getinfo(w->is, &w->real_info);
	return err ? err : REAL(fi_fabric, "FABRIC_1.1")(w->real_info->fabric_attr, &w->real_fabric, NULL);
}
