//go:build provider

// fi_getinfo: which hints can be met, and at which address.

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

#include "provider.h"

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define MESSAGE_ROLES (FI_SEND | FI_RECV)
#define MEMORY_ROLES (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define REACH (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define TX_CAPS (KINDS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE)
#define RX_CAPS (KINDS | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_SOURCE | FI_MULTI_RECV)

// libfabric passes this flag when it looks for a provider to put ofi_rxm on.
#define UNDER_UTILITY_PROVIDER (1ULL << 59)

static const char fabric_name[] = "xfab";

// A place is where an endpoint will be, and whom it will talk to.
struct place {
	xfab_address src, dest; // AF_UNSPEC if not known
	char iface[IF_NAMESIZE];
};

size_t xfab_address_size(int family)
{
	return family == AF_INET ? sizeof(struct sockaddr_in) : family == AF_INET6 ? sizeof(struct sockaddr_in6) : 0;
}

// new_info is fi_allocinfo, with zeroed room for the fields that a libfabric
// newer than these headers has appended.
static struct fi_info *new_info(void)
{
	enum { ROOM = 512 };
	struct fi_info *info = calloc(1, ROOM);
	if (info && (info->tx_attr = calloc(1, ROOM)) && (info->rx_attr = calloc(1, ROOM)) &&
	    (info->ep_attr = calloc(1, ROOM)) && (info->domain_attr = calloc(1, ROOM)) &&
	    (info->fabric_attr = calloc(1, ROOM)))
		return info;
	fi_freeinfo(info);
	return NULL;
}

static void *copy_of(const void *bytes, size_t len)
{
	void *copy = bytes && len ? malloc(len) : NULL;
	return copy ? memcpy(copy, bytes, len) : NULL;
}

// xfab_copy_info copies what this provider fills in. It returns NULL if it cannot.
struct fi_info *xfab_copy_info(const struct fi_info *from)
{
	bool whole = from->tx_attr && from->rx_attr && from->ep_attr && from->domain_attr && from->fabric_attr;
	struct fi_info *info = whole ? new_info() : NULL;
	if (!info)
		return NULL;
	info->caps = from->caps;
	info->addr_format = from->addr_format;
	if ((info->src_addr = copy_of(from->src_addr, from->src_addrlen)))
		info->src_addrlen = from->src_addrlen;
	*info->tx_attr = *from->tx_attr;
	*info->rx_attr = *from->rx_attr;
	*info->ep_attr = *from->ep_attr;
	*info->domain_attr = *from->domain_attr;
	*info->fabric_attr = *from->fabric_attr;
	info->ep_attr->auth_key = info->domain_attr->auth_key = NULL;
	info->domain_attr->name = from->domain_attr->name ? strdup(from->domain_attr->name) : NULL;
	info->fabric_attr->name = strdup(fabric_name);
	info->fabric_attr->prov_name = strdup(fabric_name);
	return info;
}

// xfab_request_info makes the info of an FI_CONNREQ event. The caller sets its handle.
struct fi_info *xfab_request_info(struct xfab_object *pep, void *from, size_t len)
{
	struct fi_info *info = xfab_copy_info(pep->info);
	if (info && (info->dest_addr = copy_of(from, len)))
		info->dest_addrlen = len;
	return info;
}

bool xfab_resolve(const char *node, const char *service, int family, int flags, xfab_address *out)
{
	struct addrinfo *found, hints = {.ai_family = family, .ai_socktype = SOCK_DGRAM, .ai_flags = flags};
	// getaddrinfo takes a port modulo 65536.
	if ((service && strtoul(service, NULL, 10) > UINT16_MAX) || getaddrinfo(node, service, &hints, &found))
		return false;
	memcpy(out, found->ai_addr, xfab_address_size(family));
	freeaddrinfo(found);
	return true;
}

static bool take_address(const void *bytes, size_t len, int family, xfab_address *out)
{
	if (len < xfab_address_size(family) || ((const struct sockaddr *)bytes)->sa_family != family)
		return false;
	memcpy(out, bytes, xfab_address_size(family));
	return true;
}

static bool same_host(const xfab_address *a, const xfab_address *b)
{
	return a->any.sa_family == AF_INET ? a->in.sin_addr.s_addr == b->in.sin_addr.s_addr :
					     IN6_ARE_ADDR_EQUAL(&a->in6.sin6_addr, &b->in6.sin6_addr);
}

static bool is_wildcard(const xfab_address *a) { return same_host(a, &(xfab_address){.in6 = {0}}); }

// route_source asks the kernel which address it would send to dest from. Nothing is sent.
static bool route_source(const xfab_address *dest, xfab_address *src)
{
	socklen_t len = xfab_address_size(dest->any.sa_family);
	int fd = socket(dest->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return false;
	bool found = !connect(fd, &dest->any, len) && !getsockname(fd, &src->any, &len);
	close(fd);
	return found;
}

static void default_route(char iface[IF_NAMESIZE])
{
	FILE *routes = fopen("/proc/thread-self/net/route", "re");
	char line[256], name[IF_NAMESIZE];
	unsigned mask;
	while (routes && !iface[0] && fgets(line, sizeof line, routes))
		if (sscanf(line, "%15s %*x %*x %*x %*d %*d %*d %x", name, &mask) == 2 && !mask)
			strcpy(iface, name);
	if (routes)
		fclose(routes);
}

// choose_interface completes p with the best address that the program and the user allow.
// There is one, not a list, because Open MPI deals a list out among the ranks of a
// host, container bridges and all.
static bool choose_interface(struct place *p, int family, const char *wanted)
{
	bool given = p->src.any.sa_family && !is_wildcard(&p->src);
	xfab_address routed = {.in6 = {0}};
	bool have_route = p->dest.any.sa_family && route_source(&p->dest, &routed);
	char usual[IF_NAMESIZE] = "";
	default_route(usual);

	struct ifaddrs *all, *best = NULL;
	int best_rank = -1;
	if (getifaddrs(&all))
		return false;
	for (struct ifaddrs *i = all; i; i = i->ifa_next) {
		const xfab_address *a = (xfab_address *)i->ifa_addr;
		if (!a || a->any.sa_family != family || !(i->ifa_flags & IFF_UP) ||
		    (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&a->in6.sin6_addr)) ||
		    (wanted && strcmp(wanted, i->ifa_name)) || (given && !same_host(a, &p->src)))
			continue;
		int rank = 8 * (have_route && same_host(a, &routed)) + 4 * !strcmp(usual, i->ifa_name) +
			   2 * !(i->ifa_flags & IFF_LOOPBACK) + !!(i->ifa_flags & IFF_RUNNING);
		if (rank > best_rank)
			best = i, best_rank = rank;
	}
	if (best) {
		snprintf(p->iface, sizeof p->iface, "%s", best->ifa_name);
		if (!p->src.any.sa_family)
			memcpy(&p->src, best->ifa_addr, xfab_address_size(family));
	}
	freeifaddrs(all);
	return best;
}

static bool locate(struct place *p, int family, const char *node, const char *service, uint64_t flags,
		   const struct fi_info *hints)
{
	bool named = node || service, source = flags & FI_SOURCE;
	int how = (source ? AI_PASSIVE : 0) | (flags & FI_NUMERICHOST ? AI_NUMERICHOST : 0);
	if (named && !xfab_resolve(node, service, family, how, source ? &p->src : &p->dest))
		return false;
	if (!p->src.any.sa_family && hints->src_addr &&
	    !take_address(hints->src_addr, hints->src_addrlen, family, &p->src))
		return false;
	if (!p->dest.any.sa_family && hints->dest_addr &&
	    !take_address(hints->dest_addr, hints->dest_addrlen, family, &p->dest))
		return false;
	const char *wanted = hints->domain_attr ? hints->domain_attr->name : NULL;
	return choose_interface(p, family, wanted ? wanted : xfab_param("iface"));
}

// choose_mr_mode picks the provider's keys where the program can live with them.
static int choose_mr_mode(uint32_t version, const struct fi_domain_attr *hints)
{
	int offered = hints ? hints->mr_mode : 0;
	int legacy = offered & (XFAB_MR_BASIC | XFAB_MR_SCALABLE);
	if (legacy == XFAB_MR_BASIC)
		return XFAB_MR_BASIC;
	if (legacy || FI_VERSION_LT(version, FI_VERSION(1, 5)))
		return XFAB_MR_SCALABLE;
	return offered & FI_MR_PROV_KEY;
}

static void describe(struct fi_info *info, uint32_t version, enum fi_ep_type type, const struct fi_info *hints)
{
	int mr_mode = choose_mr_mode(version, hints->domain_attr);
	// An access under a key that the program has reused is tried twice, which
	// lets later operations overtake it. The provider's keys are never reused.
	bool ordered = mr_mode & (FI_MR_PROV_KEY | XFAB_MR_BASIC);
	uint64_t order = FI_ORDER_SAS | (ordered ? FI_ORDER_SAW | FI_ORDER_SAR : 0);
	// Ordered atomics go one at a time, so only a program that asks gets them.
	if (((hints->tx_attr ? hints->tx_attr->msg_order : 0) | (hints->rx_attr ? hints->rx_attr->msg_order : 0)) &
	    XFAB_ATOMIC_ORDER)
		order |= XFAB_ATOMIC_ORDER;

	info->caps = (TX_CAPS | RX_CAPS | REACH) & ~(ordered ? 0 : FI_FENCE) &
		     ~(type == FI_EP_RDM ? 0 : FI_DIRECTED_RECV | FI_SOURCE);
	*info->tx_attr = (struct fi_tx_attr){
		.msg_order = order, .inject_size = XFAB_INJECT_SIZE, .size = XFAB_TX_SIZE,
		.iov_limit = 1, .rma_iov_limit = 1,
	};
	*info->rx_attr = (struct fi_rx_attr){.msg_order = order, .size = XFAB_RX_SIZE, .iov_limit = 1};
	*info->ep_attr = (struct fi_ep_attr){
		.type = type, .protocol = FI_PROV_SPECIFIC | 0xfab, .protocol_version = 1,
		.max_msg_size = XFAB_MAX_SIZE, .tx_ctx_cnt = 1, .rx_ctx_cnt = 1,
		// Alternating bits say that every bit can be ignored by itself.
		.mem_tag_format = 0xaaaaaaaaaaaaaaaaULL >> (64 - XFAB_TAG_BITS),
	};
	*info->domain_attr = (struct fi_domain_attr){
		.threading = FI_THREAD_SAFE, .control_progress = FI_PROGRESS_AUTO,
		.data_progress = FI_PROGRESS_AUTO, .resource_mgmt = FI_RM_ENABLED, .cntr_cnt = 4096,
		.mr_mode = mr_mode, .mr_key_size = 8, .mr_iov_limit = 1, .mr_cnt = XFAB_MR_COUNT,
		.cq_data_size = 8, .cq_cnt = 4096, .ep_cnt = 4096, .tx_ctx_cnt = 4096, .rx_ctx_cnt = 4096,
		.max_ep_tx_ctx = 1, .max_ep_rx_ctx = 1, .caps = REACH, .max_err_data = XFAB_ERR_DATA_SIZE,
	};
}

// Each of these returns the name of the hint from unmet, unless the offer covers it.
#define AT_MOST(attr, field) \
	if (hints->attr && hints->attr->field > offer->attr->field) return #attr "." #field
#define WITHIN(attr, field, bits) \
	if (hints->attr && hints->attr->field & ~(bits)) return #attr "." #field

static const char *unmet(const struct fi_info *hints, const struct fi_info *offer)
{
	if (hints->caps & ~offer->caps)
		return "caps";
	if (hints->fabric_attr && hints->fabric_attr->name && strcmp(hints->fabric_attr->name, fabric_name))
		return "fabric_attr.name";
	WITHIN(tx_attr, caps, offer->caps);
	WITHIN(tx_attr, op_flags, XFAB_TX_FLAGS);
	WITHIN(tx_attr, msg_order, offer->tx_attr->msg_order);
	WITHIN(tx_attr, comp_order, 0ULL);
	AT_MOST(tx_attr, inject_size);
	AT_MOST(tx_attr, size);
	AT_MOST(tx_attr, iov_limit);
	AT_MOST(tx_attr, rma_iov_limit);
	WITHIN(rx_attr, caps, offer->caps);
	WITHIN(rx_attr, op_flags, XFAB_RX_FLAGS);
	WITHIN(rx_attr, msg_order, offer->rx_attr->msg_order);
	WITHIN(rx_attr, comp_order, 0ULL);
	AT_MOST(rx_attr, size);
	AT_MOST(rx_attr, iov_limit);
	// Mercury cannot ask for a number with the top bit set.
	if (hints->ep_attr && hints->ep_attr->protocol &&
	    (hints->ep_attr->protocol | FI_PROV_SPECIFIC) != offer->ep_attr->protocol)
		return "ep_attr.protocol";
	AT_MOST(ep_attr, protocol_version);
	AT_MOST(ep_attr, max_msg_size);
	AT_MOST(ep_attr, max_order_raw_size);
	AT_MOST(ep_attr, max_order_war_size);
	AT_MOST(ep_attr, max_order_waw_size);
	WITHIN(ep_attr, mem_tag_format, (1ULL << XFAB_TAG_BITS) - 1);
	AT_MOST(ep_attr, tx_ctx_cnt);
	AT_MOST(ep_attr, rx_ctx_cnt);
	AT_MOST(ep_attr, auth_key_size);
	WITHIN(domain_attr, caps, REACH);
	AT_MOST(domain_attr, cq_data_size);
	AT_MOST(domain_attr, cq_cnt);
	AT_MOST(domain_attr, ep_cnt);
	AT_MOST(domain_attr, max_ep_tx_ctx);
	AT_MOST(domain_attr, max_ep_rx_ctx);
	AT_MOST(domain_attr, max_ep_stx_ctx);
	AT_MOST(domain_attr, max_ep_srx_ctx);
	AT_MOST(domain_attr, cntr_cnt);
	AT_MOST(domain_attr, mr_iov_limit);
	AT_MOST(domain_attr, mr_cnt);
	AT_MOST(domain_attr, auth_key_size);
	return NULL;
}

// narrow leaves of an offer what the hints asked for, as fi_getinfo(3) demands.
static void narrow(struct fi_info *info, const struct fi_info *hints)
{
	uint64_t caps = hints->caps;
	if (!(caps & KINDS))
		caps |= info->caps & (caps ? KINDS : ~0ULL);
	if (caps & (FI_MSG | FI_TAGGED) && !(caps & MESSAGE_ROLES))
		caps |= MESSAGE_ROLES;
	if (caps & (FI_RMA | FI_ATOMIC) && !(caps & MEMORY_ROLES))
		caps |= MEMORY_ROLES;
	info->caps = caps | REACH;
	info->tx_attr->caps = caps & TX_CAPS;
	info->rx_attr->caps = caps & RX_CAPS;

#define AS_ASKED(attr, field) \
	if (hints->attr && hints->attr->field) info->attr->field = hints->attr->field
	AS_ASKED(tx_attr, op_flags);
	AS_ASKED(rx_attr, op_flags);
	AS_ASKED(ep_attr, mem_tag_format);
	AS_ASKED(domain_attr, av_type);
	AS_ASKED(domain_attr, threading);
	AS_ASKED(domain_attr, control_progress);
	AS_ASKED(domain_attr, data_progress);
	info->handle = hints->handle;
}

static bool set_place(struct fi_info *info, const struct place *p)
{
	info->addr_format = p->src.any.sa_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
	info->src_addrlen = xfab_address_size(p->src.any.sa_family);
	info->dest_addrlen = xfab_address_size(p->dest.any.sa_family);
	info->src_addr = copy_of(&p->src, info->src_addrlen);
	info->dest_addr = copy_of(&p->dest, info->dest_addrlen);
	info->domain_attr->name = strdup(p->iface);
	info->fabric_attr->name = strdup(fabric_name);
	return info->src_addr && (info->dest_addr || !info->dest_addrlen) && info->domain_attr->name &&
	       info->fabric_attr->name;
}

int xfab_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		 const struct fi_info *hints, struct fi_info **list)
{
	static const struct fi_info no_hints;
	static const int families[] = {AF_INET, AF_INET6};
	static const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG};
	if (flags & UNDER_UTILITY_PROVIDER)
		return -FI_ENODATA;
	hints = hints ? hints : &no_hints;

	const char *lacking = "addr_format";
	struct fi_info **tail = list;
	*list = NULL;
	for (int f = 0; f < 2; f++) {
		uint32_t format = families[f] == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
		struct place place = {.src.in6 = {0}, .dest.in6 = {0}};
		if (hints->addr_format && hints->addr_format != FI_SOCKADDR && hints->addr_format != format)
			continue;
		if (!locate(&place, families[f], node, service, flags, hints)) {
			if (!strcmp(lacking, "addr_format"))
				lacking = "node, service, address or interface (see FI_XFAB_IFACE)";
			continue;
		}
		lacking = "ep_attr.type";
		for (int t = 0; t < 2; t++) {
			if (hints->ep_attr && hints->ep_attr->type && hints->ep_attr->type != types[t])
				continue;
			struct fi_info *info = new_info();
			if (info)
				describe(info, version, types[t], hints);
			if (!info || !set_place(info, &place)) {
				fi_freeinfo(info);
				fi_freeinfo(*list);
				return -FI_ENOMEM;
			}
			if ((lacking = unmet(hints, info))) {
				fi_freeinfo(info);
				continue;
			}
			lacking = "";
			narrow(info, hints);
			*tail = info;
			tail = &info->next;
		}
	}
	if (*list)
		return 0;
	char text[128];
	snprintf(text, sizeof text, "xfab: cannot offer the requested %s", lacking);
	xfab_log(XFAB_WARNING, text);
	return -FI_ENODATA;
}
