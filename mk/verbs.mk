# The verbs back end is linked where a Linux compiler finds its headers.

ifeq ($(shell $(GO) env GOOS GOARCH),$(shell echo linux; $(GO) env GOHOSTARCH))
TAGS += $(shell $(CC) -E -include infiniband/verbs.h -include rdma/rdma_cma.h -x c /dev/null >/dev/null 2>&1 && echo verbs)
endif
