# Installing and packaging. See docs/installing.md.

PREFIX ?= /usr/local

.PHONY: install uninstall dist test-install api

# Under sudo Go is seldom on the path, so what "make" has built is installed as it is.
install: $(if $(SUDO_USER),,build $(if $(wildcard bin/libxfab-fi.so),provider)) ## install the command, its unit, completions and man page (PREFIX=, DESTDIR=)
	packaging/install "$(DESTDIR)$(PREFIX)" bin/xfab $(wildcard bin/libxfab-fi.so)

uninstall: ## remove what install put there (PREFIX=, DESTDIR=)
	packaging/install --remove "$(DESTDIR)$(PREFIX)"

dist: build provider ## write static archives and a .deb to dist/ (needs dpkg and libfabric-dev)
	GO='$(GO)' packaging/dist '$(VERSION)'

test-install: dist ## install in every way, outside the checkout, and run the result (root)
	packaging/test

api: ## add what is newly exported to the API's listing
	CGO_ENABLED=0 $(GO) test ./api -run Listing -update
