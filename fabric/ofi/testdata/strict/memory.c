// Memory.

#include "strict.h"

static int mr_close(struct fid *fid)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	RULE(!m->local || !m->w->lingers, "memory outlives the operations that closing did not end");
	int err = fi_close(&m->real->fid);
	m->w->registrations--;
	free(m);
	return err;
}

static int mr_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	RULE(m->w->is->mr_mode & FI_MR_ENDPOINT && to == &m->w->ep.fid && m->w->enabled, "memory is bound only under FI_MR_ENDPOINT, to an enabled endpoint");
	m->bound = true;
	return 0;
}

static int mr_enable(struct fid *fid, int command, void *arg)
{
	struct memory *m = container_of(fid, struct memory, mr.fid);
	RULE(command == FI_ENABLE && m->bound, "memory is bound before it is enabled");
	m->mr.key = fi_mr_key(m->real);
	return 0;
}

// hold makes one registration slow: it removes the file $STRICT_HOLD, and waits for that to be back.
static void hold(void)
{
	const char *path = getenv("STRICT_HOLD");
	if (!path || unlink(path))
		return;
	for (int ms = 0; unlink(path); ms++) {
		RULE(ms < 20000, "the test goes on during a registration");
		usleep(1000);
	}
}

static int mr_reg(struct fid *fid, const void *buf, size_t len, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags,
		  struct fid_mr **mr, void *context)
{
	static struct fi_ops ops = {sizeof ops, .close = mr_close, .bind = mr_bind, .control = mr_enable};
	struct world *w = WORLD(fid, domain.fid);
	RULE(buf && len && access && !offset && !flags, "a registration has memory and rights, and no offset or flags");
	RULE(!w->lazy, "lazy deregistration is off");
	RULE(w->is->mr_mode & FI_MR_PROV_KEY || key <= UINT32_MAX, "a chosen key has 32 bits");
	RULE(w->is != cxi || key >= 100, "cxi's scarce keys are left alone");
	RULE(w->is != efa || access & FI_SEND, "efa is given no region, since it crashes on an atomic to a closed one");
	hold();
	struct memory *m = calloc(1, sizeof *m);
	int err = fi_mr_reg(w->real_domain, buf, len, access, 0, key, 0, &m->real, NULL);
	if (err) {
		free(m);
		return err;
	}
	m->w = w, m->start = (char *)buf, m->len = len, m->local = access & FI_SEND;
	m->mr = (struct fid_mr){{FI_CLASS_MR, context, &ops}, m, w->is->mr_mode & FI_MR_ENDPOINT ? FI_KEY_NOTAVAIL : fi_mr_key(m->real)};
	w->registrations++;
	*mr = &m->mr;
	return 0;
}

void check_local(struct world *w, const void *buf, size_t len, struct memory *m)
{
	RULE(m || !(w->is->mr_mode & FI_MR_LOCAL), "under FI_MR_LOCAL every buffer has a descriptor");
	RULE(!m || ((char *)buf >= m->start && (char *)buf + len <= m->start + m->len), "a buffer lies within its descriptor");
}

struct fi_ops_mr mr_ops = {sizeof mr_ops, .reg = mr_reg};
