# The test guests and the Vagrant VMs. See docs/vms.md.

.PHONY: test-vm test-verbs test-zerocopy vm-perftest vm-up vm-bench vm-down

test-vm: ## run the tests of drivers and verbs in QEMU guests (SETS=)
	vagrant/guest/test $(SETS)

test-verbs: ## run the whole conformance suite on verbs between two guests
	vagrant/guest/test verbs

test-zerocopy: ## test AF_XDP's zero-copy mode in guests with the newest kernel
	vagrant/guest/test zerocopy

vm-perftest: ## measure verbs beside ib_write_lat and ib_write_bw in QEMU guests
	vagrant/guest/test perftest

vm-up: build ## start two Vagrant VMs with xfab, its agent and Soft-RoCE
	$(if $(filter verbs,$(TAGS)),,$(error the VMs need verbs; run: sudo apt-get install gcc libibverbs-dev librdmacm-dev))
	vagrant/vm up

vm-bench: ## run xfab bench between those VMs on each back end (ARGS=)
	vagrant/vm bench $(ARGS)

vm-down: ## remove those VMs
	vagrant/vm down
