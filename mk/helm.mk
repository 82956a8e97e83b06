KUBERNETES_DIR := $(CURDIR)/.tools/kubernetes

$(KUBERNETES_DIR)/.installed: test/helm/environment.yml
	micromamba create --yes --quiet --prefix $(KUBERNETES_DIR) --file $<
	touch $@

# It checks and unpacks the image, as a second reader of what deploy/image writes.
CRANE := $(CURDIR)/.tools/crane/bin/crane

$(CRANE):
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/crane --channel conda-forge crane

.PHONY: test-helm
test-helm: $(KUBERNETES_DIR)/.installed $(CRANE) image build-release ## install the chart into a real API server, and run its pods' commands (Linux, micromamba)
	KVROUTER_RELEASE=$(RELEASE_DIR) KVROUTER_CRANE=$(CRANE) KVROUTER_KUBERNETES_BIN=$(KUBERNETES_DIR)/bin $(GO_TEST) -count=1 -parallel 4 ./test/helm
