#include <sys/socket.h>

#include "harness.h"

bool near;

static struct {
	const char *name;
	void (*run)(void);
} tests[128];
static int test_count;

void list_test(const char *name, void (*run)(void))
{
	tests[test_count].name = name;
	tests[test_count++].run = run;
}

// With no arguments it lists the tests. "near NAME" and "far NAME" run one.
int main(int argc, char **argv)
{
	for (int i = 0; i < test_count; i++) {
		if (argc < 3) {
			puts(tests[i].name);
		} else if (!strcmp(argv[2], tests[i].name)) {
			near = !strcmp(argv[1], "near");
			tests[i].run();
			return 0;
		}
	}
	return argc >= 3;
}

void swap(void *value, size_t size)
{
	EQ(write(STDIN_FILENO, value, size), size);
	EQ(recv(STDIN_FILENO, value, size, MSG_WAITALL), size);
}

void meet(void) { swap(&(char){0}, 1); }

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();
	hints->fabric_attr->prov_name = strdup("xfab");
	hints->ep_attr->type = type;
	hints->caps = caps;
	return hints;
}

void open_fabric(struct side *s, struct fi_info *hints)
{
	*s = (struct side){0};
	OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &s->info));
	fi_freeinfo(hints);
	OK(fi_fabric(s->info->fabric_attr, &s->fabric, NULL));
	OK(fi_eq_open(s->fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_FD}, &s->eq, NULL));
	OK(fi_domain(s->fabric, s->info, &s->domain, NULL));
	struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
	OK(fi_cq_open(s->domain, &cq, &s->cq, NULL));
	OK(fi_av_open(s->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &s->av, NULL));
}

void open_endpoint(struct side *s, struct fi_info *info, uint64_t bind_flags)
{
	OK(fi_endpoint(s->domain, info, &s->ep, s));
	OK(fi_ep_bind(s->ep, info->ep_attr->type == FI_EP_RDM ? &s->av->fid : &s->eq->fid, 0));
	OK(fi_ep_bind(s->ep, &s->cq->fid, FI_TRANSMIT | FI_RECV | bind_flags));
	OK(fi_enable(s->ep));
}

void introduce(struct side *s)
{
	struct sockaddr_in6 name = {0};
	OK(fi_getname(&s->ep->fid, &name, &(size_t){sizeof name}));
	swap(&name, sizeof name);
	EQ(fi_av_insert(s->av, &name, 1, &s->peer, 0, NULL), 1);
}

struct side open_with(struct fi_info *hints)
{
	struct side s;
	open_fabric(&s, hints);
	open_endpoint(&s, s.info, 0);
	introduce(&s);
	return s;
}

struct side open_rdm(uint64_t caps, int mr_mode)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, caps);
	hints->domain_attr->mr_mode = mr_mode;
	return open_with(hints);
}

void close_side(struct side *s)
{
	if (s->ep)
		OK(fi_close(&s->ep->fid));
	OK(fi_close(&s->av->fid));
	OK(fi_close(&s->cq->fid));
	OK(fi_close(&s->domain->fid));
	OK(fi_close(&s->eq->fid));
	OK(fi_close(&s->fabric->fid));
	fi_freeinfo(s->info);
}

struct fi_cq_tagged_entry done_at(struct side *s, void *context, fi_addr_t *from, const char *file, int line)
{
	struct fi_cq_tagged_entry entry = {0};
	struct fi_cq_err_entry error = {0};
	ssize_t n = fi_cq_sreadfrom(s->cq, &entry, 1, from, NULL, TIMEOUT_MS);
	if (n == -FI_EAVAIL && fi_cq_readerr(s->cq, &error, 0) == 1)
		FAIL("%s:%d: %s", file, line, fi_cq_strerror(s->cq, error.prov_errno, error.err_data, NULL, 0));
	if (n != 1 || entry.op_context != context)
		FAIL("%s:%d: read %zd with context %p, want one with %p", file, line, n, entry.op_context, context);
	return entry;
}

struct fi_cq_err_entry fails_at(struct side *s, void *context, int err, const char *words, const char *file, int line)
{
	struct fi_cq_tagged_entry entry;
	struct fi_cq_err_entry error = {0};
	char sentence[1024];
	ssize_t n = fi_cq_sread(s->cq, &entry, 1, NULL, TIMEOUT_MS);
	if (n != -FI_EAVAIL || fi_cq_readerr(s->cq, &error, 0) != 1)
		FAIL("%s:%d: read %zd, want an error", file, line, n);
	fi_cq_strerror(s->cq, error.prov_errno, error.err_data, sentence, sizeof sentence);
	if (error.op_context != context || error.err != err || !strstr(sentence, words) ||
	    strncmp(sentence, "xfab: ", 6) || strcmp(sentence, error.err_data))
		FAIL("%s:%d: %p failed with %d \"%s\", want %p with %d \"%s\"", file, line, error.op_context, error.err,
		     sentence, context, err, words);
	return error;
}

static unsigned char pattern(size_t i, unsigned seed) { return ((unsigned)i + seed) * 2654435761u >> 24; }

void fill(void *buf, size_t len, unsigned seed)
{
	for (size_t i = 0; i < len; i++)
		((unsigned char *)buf)[i] = pattern(i, seed);
}

bool filled(const void *buf, size_t len, unsigned seed)
{
	for (size_t i = 0; i < len; i++)
		if (((const unsigned char *)buf)[i] != pattern(i, seed))
			return false;
	return true;
}
