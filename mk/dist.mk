VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
SHA256SUM := $(if $(shell command -v sha256sum),sha256sum,shasum -a 256)

.PHONY: dist docs
dist: ## build static binaries for Linux and macOS, the chart, the Python wheel and checksums, in dist/ (needs helm and pip)
	@command -v helm >/dev/null || test -x $(KUBERNETES_DIR)/bin/helm || { echo "make dist needs helm; install it, or run make test-helm once"; exit 1; }
	rm -rf dist
	python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist ./api/python
	PATH="$$PATH:$(abspath $(KUBERNETES_DIR))/bin" helm package deploy/helm/kvrouter --destination dist
	set -e; for platform in $(PLATFORMS); do \
		name=kvrouter-$(VERSION)-$$(echo $$platform | tr / -); \
		GOOS=$${platform%/*} GOARCH=$${platform#*/} \
			go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o dist/$$name/kvrouter ./cmd/kvrouter; \
		cp -R LICENSE README.md docs deploy examples dist/$$name/; \
		tar -C dist -czf dist/$$name.tar.gz $$name; \
		rm -r dist/$$name; \
	done
	cd dist && $(SHA256SUM) *.tar.gz *.tgz *.whl > SHA256SUMS

docs: ## rewrite the flag and metric references from the code
	go test ./cmd/kvrouter -run ReferenceIsCurrent -rewrite
