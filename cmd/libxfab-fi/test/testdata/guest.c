// The Go runtime as a guest in a C program.

#include <dlfcn.h>
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "harness.h"

static void ping_pong(struct side *s, int rounds)
{
	for (int i = 0, got; i < rounds; i++) {
		OK(fi_recv(s->ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
		OK(fi_inject(s->ep, &i, sizeof i, s->peer));
		DONE(s, 1);
		EQ(got, i);
	}
}

TEST(signals_stay_with_the_program)
{
	struct side s = open_rdm(FI_MSG, 0);
	sigset_t set;
	int got;
	ping_pong(&s, 10);
	OK(sigprocmask(SIG_BLOCK, NULL, &set));
	CHECK(!sigismember(&set, SIGTERM));
	// A thread of the provider that left SIGTERM unblocked would die of it.
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	OK(sigprocmask(SIG_BLOCK, &set, NULL));
	OK(kill(getpid(), SIGTERM));
	usleep(20000);
	OK(sigwait(&set, &got));
	meet();
	close_side(&s);
}

static volatile sig_atomic_t ticks;

static void hungry_handler(int signal)
{
	volatile char frame[64 << 10];
	for (size_t i = 0; i < sizeof frame; i += 64)
		frame[i] = -1;
	ticks++;
}

TEST(a_handler_may_use_the_stack)
{
	struct side s = open_rdm(FI_MSG, 0);
	OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = hungry_handler, .sa_flags = SA_RESTART}, NULL));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL));
	while (ticks < 2000)
		EQ(fi_cq_read(s.cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
	meet();
	ping_pong(&s, 200);
	meet();
	close_side(&s);
}

static sigjmp_buf recovered;
static void *volatile caller;
static volatile bool traced;

static void trace(int signal)
{
	void *frames[32];
	traced = false;
	for (int n = backtrace(frames, 32); n > 0; n--)
		traced = traced || frames[n - 1] == caller;
	siglongjmp(recovered, 1);
}

__attribute__((noinline)) static void crash(volatile char *at)
{
	caller = __builtin_return_address(0);
	if (at)
		*at = 1;
	else
		raise(SIGSEGV);
}

static char *forbidden_page(void) { return mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

TEST(a_crash_handler_sees_the_whole_stack)
{
	OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = trace}, NULL));
	struct side s = open_rdm(FI_MSG, 0);
	char *page = forbidden_page();
	for (volatile int sent = 0; sent < 2; sent++) {
		if (!sigsetjmp(recovered, 1))
			crash(sent ? NULL : page);
		CHECK(traced);
		traced = false;
	}
	// A fault in the provider's own copy is still an error.
	OK(fi_recv(s.ep, page, 8, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
	OK(fi_inject(s.ep, "hello", 6, s.peer));
	FAILS(&s, 1, FI_EINVAL, "buffer");
	meet();
	close_side(&s);
}

TEST(a_crash_without_a_handler_ends_by_its_signal)
{
	int status;
	if (!fork()) {
		OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
		open_rdm(FI_MSG, 0);
		crash(near ? forbidden_page() : NULL);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

TEST(a_forked_child_is_refused)
{
	struct side s = open_rdm(FI_MSG, 0);
	int status;
	if (!fork())
		_exit(fi_inject(s.ep, NULL, 0, s.peer) != -FI_EOPBADSTATE ||
		      fi_fabric(s.info->fabric_attr, &s.fabric, NULL) != -FI_EOPBADSTATE);
	CHECK(wait(&status) > 0 && status == 0);
	OK(system("exit 0"));
	ping_pong(&s, 10);
	meet();
	close_side(&s);
}

TEST(dlclose_leaves_it_loaded)
{
	char path[4096];
	snprintf(path, sizeof path, "%s/libxfab-fi.so", getenv("FI_PROVIDER_PATH"));
	OK(dlclose(dlopen(path, RTLD_NOW)));
	CHECK(dlopen(path, RTLD_NOW | RTLD_NOLOAD));
}
