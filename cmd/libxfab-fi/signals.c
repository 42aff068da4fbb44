//go:build provider

// Keeps the program's signals as they were before the Go runtime came.

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

// Go must see a fault first, to turn a bad buffer into an error. But no unwinder can
// pass Go's frames, so a handler that Go called would print no backtrace. Instead Go
// passes the fault to decline and returns, and on_fault calls the program's handler.
static struct {
	int signal;
	struct sigaction program, go;
} faults[] = {{SIGSEGV}, {SIGBUS}, {SIGFPE}};
enum { FAULTS = sizeof faults / sizeof *faults };

static void decline(int signal, siginfo_t *info, void *context) { info->si_signo = 0; }

// prepare does what the kernel would have done on the way to the program's action,
// and returns the handler to call, if any.
__attribute__((noinline)) static void *prepare(struct sigaction *action, siginfo_t *info, ucontext_t *context)
{
	int signal = info->si_signo;
	bool sent = info->si_code <= 0;
	void *handler = action->sa_handler;
	if (handler == SIG_IGN && sent)
		return NULL;
	if (handler == SIG_IGN || handler == SIG_DFL) {
		// On return the instruction faults again, and the core dump shows just that.
		sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
		if (sent)
			raise(signal);
		return NULL;
	}
	if (action->sa_flags & SA_RESETHAND)
		action->sa_handler = SIG_DFL;
	sigset_t mask = action->sa_mask;
	if (!(action->sa_flags & SA_NODEFER))
		sigaddset(&mask, signal);
	for (int s = 1; s < NSIG; s++)
		if (sigismember(&context->uc_sigmask, s) == 1)
			sigaddset(&mask, s);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return handler;
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	int i = 0;
	while (faults[i].signal != signal)
		i++;
	if (info->si_code > 0) { // not sent by kill
		faults[i].go.sa_sigaction(signal, info, context);
		if (info->si_signo)
			return;
		info->si_signo = signal;
	}
	void (*handler)(int, siginfo_t *, void *) = prepare(&faults[i].program, info, context);
	if (handler)
		handler(signal, info, context); // a tail call, which leaves no frame of ours
}

// The Go runtime starts in a constructor that runs between the next two. All its
// threads inherit that moment's signal mask, so they never take a signal that was
// meant for the program.
static sigset_t program_mask;

__attribute__((constructor(101))) static void before_go(void)
{
	sigset_t all;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &program_mask);
	struct sigaction declining = {.sa_sigaction = decline, .sa_flags = SA_SIGINFO | SA_ONSTACK};
	for (int i = 0; i < FAULTS; i++)
		sigaction(faults[i].signal, &declining, &faults[i].program);
}

__attribute__((constructor)) static void after_go(void)
{
	for (int i = 0; i < FAULTS; i++) {
		sigaction(faults[i].signal, NULL, &faults[i].go);
		struct sigaction ours = faults[i].go;
		ours.sa_sigaction = on_fault;
		sigaction(faults[i].signal, &ours, NULL);
	}
	pthread_sigmask(SIG_SETMASK, &program_mask, NULL);
}
