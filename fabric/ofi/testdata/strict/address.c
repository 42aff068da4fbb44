// Addresses.

#include "strict.h"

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
	if (w->is != efa)
		memcpy(&w->peers[i].cookie, (char *)name + COOKIE_AT, 4);
	*addr = FIRST_PEER + i;
	return 1;
}

fi_addr_t lookup(struct world *w, fi_addr_t addr)
{
	RULE(addr - FIRST_PEER < PEERS && w->peers[addr - FIRST_PEER].used, "an address is in the address vector");
	return w->peers[addr - FIRST_PEER].real;
}

bool shares_cookie(struct world *w, fi_addr_t addr) { return w->peers[addr - FIRST_PEER].cookie == w->cookie; }

static int av_remove(struct fid_av *av, fi_addr_t *addr, size_t count, uint64_t flags)
{
	struct world *w = WORLD(av, av);
	fi_addr_t real = lookup(w, *addr);
	for (int i = 0; i < w->delays; i++)
		RULE(w->delayed[i].peer != real, "an address is not removed under its operations");
	w->peers[*addr - FIRST_PEER].used = false;
	w->sending -= w->peers[*addr - FIRST_PEER].stuck; // efa_rdm_peer_destruct reports none of them
	w->peers[*addr - FIRST_PEER].stuck = 0;
	return fi_av_remove(w->real_av, &real, 1, 0);
}

static int ep_getname(struct fid *fid, void *name, size_t *size)
{
	struct world *w = WORLD(fid, ep.fid);
	size_t room = *size, real = SOCKADDR;
	if (room < (*size = w->is->address_size))
		return -FI_ETOOSMALL;
	memset(name, 0, *size);
	if (w->is != efa)
		memcpy((char *)name + COOKIE_AT, &w->cookie, 4);
	return fi_getname(&w->real_ep->fid, (char *)name + *size - SOCKADDR, &real);
}

struct fi_ops_av av_ops = {sizeof av_ops, .insert = av_insert, .remove = av_remove};
struct fi_ops_cm cm_ops = {sizeof cm_ops, .getname = ep_getname};
