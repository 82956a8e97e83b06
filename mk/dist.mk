VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
SHA256SUM := $(if $(shell command -v sha256sum),sha256sum,shasum -a 256)

# The image's certificate authorities and time zones.
IMAGE_PACKAGES := $(CURDIR)/.tools/image
INSTALL_IMAGE_PACKAGES := rm -rf $(IMAGE_PACKAGES) && \
	python3 -m pip install --quiet --disable-pip-version-check --no-compile --target $(IMAGE_PACKAGES) certifi tzdata
PACK_IMAGE = python3 deploy/image/build.py --packages $(IMAGE_PACKAGES) --version $(VERSION)

$(IMAGE_PACKAGES)/certifi:
	$(INSTALL_IMAGE_PACKAGES)

.PHONY: image dist docs
image: $(IMAGE_PACKAGES)/certifi build ## pack bin/kvrouter as the OCI image bin/kvrouter.oci.tar (Linux)
	$(PACK_IMAGE) --binary bin/kvrouter --architecture $$(go env GOARCH) bin/kvrouter.oci.tar

dist: ## build static binaries for Linux and macOS, OCI images, the chart, the Python wheel and checksums, in dist/ (needs helm and pip)
	@command -v helm >/dev/null || test -x $(KUBERNETES_DIR)/bin/helm || { echo "make dist needs helm; install it, or run make test-helm once"; exit 1; }
	rm -rf dist
	$(INSTALL_IMAGE_PACKAGES)
	python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist ./api/python
	PATH="$$PATH:$(abspath $(KUBERNETES_DIR))/bin" helm package deploy/helm/kvrouter --destination dist
	set -e; for platform in $(PLATFORMS); do \
		name=kvrouter-$(VERSION)-$$(echo $$platform | tr / -); \
		GOOS=$${platform%/*} GOARCH=$${platform#*/} \
			go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o dist/$$name/kvrouter ./cmd/kvrouter; \
		if [ $${platform%/*} = linux ]; then \
			$(PACK_IMAGE) --binary dist/$$name/kvrouter --architecture $${platform#*/} dist/$$name.oci.tar; \
		fi; \
		cp -R LICENSE README.md docs deploy examples dist/$$name/; \
		tar -C dist -czf dist/$$name.tar.gz $$name; \
		rm -r dist/$$name; \
	done
	cd dist && $(SHA256SUM) kvrouter* > SHA256SUMS

docs: ## rewrite the flag and metric references from the code
	go test ./cmd/kvrouter -run ReferenceIsCurrent -rewrite
