// What fi_getinfo promises, and the calls that are refused.

#include <rdma/fi_collective.h>

#include "harness.h"

#define UNOFFERED(change)                                                                          \
	do {                                                                                       \
		struct fi_info *info, *h = hints_for(FI_EP_UNSPEC, 0);                             \
		change;                                                                            \
		if (fi_getinfo(VERSION, NULL, NULL, 0, h, &info) != -FI_ENODATA)                   \
			FAIL("offered in spite of %s", #change);                                   \
		fi_freeinfo(h);                                                                    \
	} while (0)

TEST(getinfo_claims_only_what_works)
{
	UNOFFERED(h->ep_attr->type = FI_EP_DGRAM);
	UNOFFERED(h->caps = FI_RMA | FI_RMA_EVENT);
	UNOFFERED(h->caps = FI_RMA | FI_FENCE); // only with FI_MR_PROV_KEY
	UNOFFERED(h->caps = FI_COLLECTIVE);
	UNOFFERED(h->caps = FI_MSG | FI_HMEM);
	UNOFFERED(h->addr_format = FI_SOCKADDR_IB);
	UNOFFERED(h->tx_attr->iov_limit = 2);
	UNOFFERED(h->tx_attr->inject_size = 1025);
	UNOFFERED(h->tx_attr->msg_order = FI_ORDER_WAW);
	UNOFFERED(h->ep_attr->max_msg_size = (1 << 30) + 1);
	UNOFFERED(h->ep_attr->mem_tag_format = ~0ULL);
	UNOFFERED(h->ep_attr->protocol = FI_PROTO_UDP);
	UNOFFERED(h->domain_attr->name = strdup("nosuch0"));

	struct fi_info *info, *hints = hints_for(FI_EP_RDM, FI_TAGGED | FI_SEND);
	EQ(fi_getinfo(VERSION, getenv("FAR"), "70000", 0, hints, &info), -FI_ENODATA);
	OK(fi_getinfo(VERSION, getenv("FAR"), "7640", 0, hints, &info));
	EQ(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
	EQ(ntohs(((struct sockaddr_in *)info->dest_addr)->sin_port), 7640);
	CHECK(!info->next && !strcmp(info->fabric_attr->prov_name, "xfab")); // nothing is layered on it
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

TEST(getinfo_answers_as_asked)
{
	struct fi_info *info, *hints = hints_for(FI_EP_RDM, FI_MSG);
	hints->ep_attr->protocol = 0xfab; // as in Mercury's table
	hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &info));
	EQ(info->domain_attr->control_progress, FI_PROGRESS_MANUAL);
	EQ(info->domain_attr->data_progress, FI_PROGRESS_MANUAL);
	EQ(info->domain_attr->av_type, FI_AV_UNSPEC);
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

TEST(the_rest_is_enosys)
{
	struct side s = open_rdm(EVERYTHING, 0);
	struct fid_ep *ep;
	EQ(fi_scalable_ep(s.domain, s.info, &ep, NULL), -FI_ENOSYS);
	EQ(fi_srx_context(s.domain, s.info->rx_attr, &ep, NULL), -FI_ENOSYS);
	EQ(fi_cq_open(s.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_SET}, &(struct fid_cq *){0}, NULL), -FI_ENOSYS);
	EQ(fi_av_open(s.domain, &(struct fi_av_attr){.name = "shared"}, &(struct fid_av *){0}, NULL), -FI_ENOSYS);
	EQ(fi_barrier(s.ep, 0, NULL), -FI_ENOSYS);
	EQ(fi_join(s.ep, NULL, 0, &(struct fid_mc *){0}, NULL), -FI_ENOSYS);
	EQ(fi_connect(s.ep, s.info->src_addr, NULL, 0), -FI_ENOSYS);
	EQ(fi_ep_alias(s.ep, &ep, FI_TRANSMIT), -FI_ENOSYS);
	close_side(&s);
}

TEST(bad_calls_are_refused)
{
	struct side s;
	static char buf[2048];
	struct iovec two[2] = {{buf, 1}, {buf, 1}};
	open_fabric(&s, hints_for(FI_EP_RDM, EVERYTHING | FI_DIRECTED_RECV));
	OK(fi_endpoint(s.domain, s.info, &s.ep, NULL));
	EQ(fi_send(s.ep, buf, 1, NULL, 0, NULL), -FI_EOPBADSTATE);
	EQ(fi_enable(s.ep), -FI_ENOCQ);
	EQ(fi_ep_bind(s.ep, &s.cq->fid, 0), -FI_EBADFLAGS);
	EQ(fi_ep_bind(s.ep, &s.domain->fid, 0), -FI_EINVAL);
	OK(fi_ep_bind(s.ep, &s.cq->fid, FI_TRANSMIT | FI_RECV));
	EQ(fi_enable(s.ep), -FI_ENOAV);
	OK(fi_ep_bind(s.ep, &s.av->fid, 0));
	OK(fi_enable(s.ep));
	introduce(&s);

	EQ(fi_send(s.ep, NULL, 1, NULL, s.peer, NULL), -FI_EINVAL);
	EQ(fi_send(s.ep, buf, (1 << 30) + 1, NULL, s.peer, NULL), -FI_EMSGSIZE);
	EQ(fi_send(s.ep, buf, SIZE_MAX, NULL, s.peer, NULL), -FI_EMSGSIZE);
	EQ(fi_inject(s.ep, buf, 1025, s.peer), -FI_EMSGSIZE);
	EQ(fi_sendv(s.ep, two, NULL, 2, s.peer, NULL), -FI_EINVAL);
	EQ(fi_tsend(s.ep, buf, 1, NULL, s.peer, 1ULL << 62, NULL), -FI_EINVAL);
	EQ(fi_trecv(s.ep, buf, 1, NULL, s.peer, 1ULL << 63, 0, NULL), -FI_EINVAL);
	EQ(fi_trecvmsg(s.ep, &(struct fi_msg_tagged){two, NULL, 1, s.peer}, FI_MULTI_RECV), -FI_EBADFLAGS);
	EQ(fi_sendmsg(s.ep, &(struct fi_msg){two, NULL, 1, s.peer}, FI_TRIGGER), -FI_EBADFLAGS);
	EQ(fi_cq_readerr(s.cq, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
	size_t size = 4;
	EQ(fi_getname(&s.ep->fid, buf, &size), -FI_ETOOSMALL);
	EQ(size, sizeof(struct sockaddr_in));

	struct fid *in_use[] = {&s.cq->fid, &s.av->fid, &s.domain->fid, &s.fabric->fid};
	for (int i = 0; i < 4; i++)
		EQ(fi_close(in_use[i]), -FI_EBUSY);

	struct fid_ep *twin;
	OK(fi_getname(&s.ep->fid, s.info->src_addr, &s.info->src_addrlen));
	EQ(fi_endpoint(s.domain, s.info, &twin, NULL), -FI_EADDRINUSE);
	setenv("FI_XFAB_PEER_TIMEOUT", "30", 1);
	EQ(fi_endpoint(s.domain, s.info, &twin, NULL), -FI_EINVAL);
	NOTHING(&s);
	close_side(&s);
}

TEST(bad_addresses_are_errors)
{
	setenv("FI_XFAB_PEER_TIMEOUT", "2s", 1);
	struct side s = open_rdm(EVERYTHING | FI_DIRECTED_RECV, 0);
	struct sockaddr_in names[4] = {0};
	fi_addr_t addrs[4];
	int errs[4];
	char text[64];
	OK(fi_av_lookup(s.av, s.peer, &names[1], &(size_t){sizeof names[1]}));
	names[1].sin_port = htons(9); // a closed port
	names[2] = names[3] = names[1];
	names[2].sin_port = 0;
	names[3].sin_addr.s_addr ^= htonl(0x80); // an absent host of the same subnet
	EQ(fi_av_insert(s.av, names, 4, addrs, FI_SYNC_ERR, errs), 2);
	CHECK(addrs[0] == FI_ADDR_NOTAVAIL && addrs[1] == 1 && addrs[2] == FI_ADDR_NOTAVAIL && addrs[3] == 2);
	CHECK(errs[0] == FI_EINVAL && !errs[1] && errs[2] == FI_EINVAL && !errs[3]);
	CHECK(strstr(fi_av_straddr(s.av, &names[1], text, &(size_t){sizeof text}), ":9"));

	EQ(fi_send(s.ep, NULL, 0, NULL, 3, NULL), -FI_EINVAL);
	EQ(fi_write(s.ep, NULL, 0, NULL, FI_ADDR_NOTAVAIL, 0, 0, NULL), -FI_EINVAL);
	EQ(fi_recv(s.ep, NULL, 0, NULL, 3, NULL), -FI_EINVAL);
	OK(fi_send(s.ep, NULL, 0, NULL, addrs[1], CONTEXT(1)));
	FAILS(&s, 1, FI_ECONNREFUSED, "nothing listens");
	OK(fi_recv(s.ep, NULL, 0, NULL, addrs[1], CONTEXT(2)));
	FAILS(&s, 2, FI_ECONNREFUSED, "nothing listens");
	OK(fi_write(s.ep, NULL, 0, NULL, addrs[3], 0, 0, CONTEXT(3)));
	FAILS(&s, 3, FI_EHOSTUNREACH, "connect");

	OK(fi_av_remove(s.av, &addrs[1], 1, 0));
	EQ(fi_av_remove(s.av, &addrs[1], 1, 0), -FI_EINVAL);
	EQ(fi_send(s.ep, NULL, 0, NULL, addrs[1], NULL), -FI_EINVAL);
	// Its index is used again, and leads to the new address.
	OK(fi_getname(&s.ep->fid, &names[0], &(size_t){sizeof names[0]}));
	EQ(fi_av_insert(s.av, names, 1, addrs, 0, NULL), 1);
	EQ(addrs[0], addrs[1]);
	OK(fi_send(s.ep, NULL, 0, NULL, addrs[0], CONTEXT(4)));
	DONE(&s, 4);
	meet();
	close_side(&s);
}
