//go:build provider

// The entry point, and what it takes to be a guest in a C program.

#include <pthread.h>
#include <stdio.h>

#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include "provider.h"

static struct fi_provider provider = {
	.name = "xfab",
	.version = FI_VERSION(1, 0),
	.getinfo = xfab_getinfo,
	.fabric = xfab_fabric,
};

bool xfab_forked;

static void note_fork(void) { xfab_forked = true; }

int xfab_refuse_forked(void)
{
	static bool said;
	if (!__atomic_exchange_n(&said, true, __ATOMIC_RELAXED))
		xfab_log(XFAB_FAILURE, "xfab: this process was forked after libfabric had loaded the "
				       "provider; fork before the first libfabric call, or exec");
	return -FI_EOPBADSTATE;
}

// libfabric calls dlclose on its providers, which Go would not survive. The Go
// linker marks the library NODELETE, so that does nothing.
__attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void)
{
	// libfabric skips a provider that is older than the version a program asks for.
	// Versions 1 and 2 only append to their structures; see new_info.
	provider.fi_version = FI_VERSION(2, 0xffff);
	if (fi_version() < provider.fi_version)
		provider.fi_version = fi_version();

	pthread_atfork(NULL, NULL, note_fork);
	fi_param_define(&provider, "iface", FI_PARAM_STRING,
			"The interface whose address endpoints take (default: the one that leads to "
			"the destination, or else that of the default route)");
	fi_param_define(&provider, "backend", FI_PARAM_STRING, "auto, xdp, udp or shm (default: auto)");
	fi_param_define(&provider, "secret_file", FI_PARAM_STRING,
			"A file with the secret that authenticates peers and encrypts (default: none)");
	fi_param_define(&provider, "peer_timeout", FI_PARAM_STRING,
			"The silence after which a peer is given up, such as 30s (default: 5s)");
	return &provider;
}

// xfab_param returns the value of FI_XFAB_<name>, or NULL if it is unset or empty.
const char *xfab_param(const char *name)
{
	char *value = NULL;
	fi_param_get(&provider, name, &value);
	return value && *value ? value : NULL;
}

// xfab_log writes to libfabric's log. A failure goes to standard error if that log
// is off, because programs such as Open MPI report no more than a number.
void xfab_log(enum xfab_severity severity, const char *text)
{
	enum fi_log_level level = severity == XFAB_NOTE ? FI_LOG_INFO : FI_LOG_WARN;
	if (fi_log_enabled(&provider, level, FI_LOG_EP_CTRL))
		fi_log(&provider, level, FI_LOG_EP_CTRL, "xfab", 0, "%s\n", text);
	else if (severity == XFAB_FAILURE)
		fprintf(stderr, "%s\n", text);
}

ssize_t xfab_nosys(void) { return -FI_ENOSYS; }

// The sentences of the latest errors, by prov_errno. err_data cannot carry them
// all, since a rejection must have the listener's data there.
enum { REMEMBERED = 256 };
static pthread_mutex_t sentences_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	int number;
	char text[XFAB_ERR_DATA_SIZE];
} sentences[REMEMBERED];

int xfab_remember(const char *sentence)
{
	static int last;
	pthread_mutex_lock(&sentences_lock);
	int number = last = last % INT32_MAX + 1;
	sentences[number % REMEMBERED].number = number;
	char *text = sentences[number % REMEMBERED].text;
	text[0] = 0;
	strncat(text, sentence, XFAB_ERR_DATA_SIZE - 1);
	pthread_mutex_unlock(&sentences_lock);
	return number;
}

const char *xfab_recall(int number, char *buf, size_t len)
{
	const char *text = "xfab: not one of the latest 256 errors; ask right after reading an error";
	pthread_mutex_lock(&sentences_lock);
	if (number > 0 && sentences[number % REMEMBERED].number == number)
		text = sentences[number % REMEMBERED].text;
	if (buf && len) {
		snprintf(buf, len, "%s", text);
		text = buf;
	}
	pthread_mutex_unlock(&sentences_lock);
	return text;
}
