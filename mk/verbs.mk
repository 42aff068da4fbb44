# The verbs back end is linked where a Linux compiler finds its headers.

ifeq ($(shell $(GO) env GOOS GOARCH 2>/dev/null),$(shell echo linux; $(GO) env GOHOSTARCH 2>/dev/null || true))
TAGS += $(shell $(CC) -E -include infiniband/verbs.h -include rdma/rdma_cma.h -x c /dev/null >/dev/null 2>&1 && echo verbs)
endif
