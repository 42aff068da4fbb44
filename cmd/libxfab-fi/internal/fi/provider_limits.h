#ifndef XFAB_LIMITS_H
#define XFAB_LIMITS_H

#include <rdma/fabric.h>

// The limits that fi_getinfo states.
enum {
	XFAB_INJECT_SIZE = 1024,
	XFAB_TX_SIZE = 8192,
	XFAB_RX_SIZE = 32768,
	XFAB_MAX_SIZE = 1 << 30,
	XFAB_MR_COUNT = 16384,
	XFAB_CM_DATA_SIZE = 256,
	XFAB_ERR_DATA_SIZE = 1024,
	XFAB_TAG_BITS = 62,
};

#define XFAB_TX_FLAGS                                                                              \
	(FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE |                   \
	 FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
#define XFAB_RX_FLAGS (FI_COMPLETION | FI_MULTI_RECV)

#endif
