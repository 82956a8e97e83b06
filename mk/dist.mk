VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
SHA256SUM := $(if $(shell command -v sha256sum),sha256sum,shasum -a 256)

.PHONY: dist docs
dist: ## build static binaries for Linux and macOS, the packaged chart and checksums, in dist/ (needs helm)
	@command -v helm >/dev/null || test -x $(KUBERNETES_DIR)/bin/helm || { echo "make dist needs helm; install it, or run make test-helm once"; exit 1; }
	rm -rf dist
	set -e; for platform in $(PLATFORMS); do \
		name=kvrouter-$(VERSION)-$$(echo $$platform | tr / -); \
		GOOS=$${platform%/*} GOARCH=$${platform#*/} \
			go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o dist/$$name/kvrouter ./cmd/kvrouter; \
		cp -R LICENSE README.md docs dist/$$name/; \
		tar -C dist -czf dist/$$name.tar.gz $$name; \
		rm -r dist/$$name; \
	done
	PATH="$$PATH:$(abspath $(KUBERNETES_DIR))/bin" helm package deploy/helm/kvrouter --destination dist
	cd dist && $(SHA256SUM) *.tar.gz *.tgz > SHA256SUMS

docs: ## rewrite the flag and metric references from the code
	go test ./cmd/kvrouter -run ReferenceIsCurrent -rewrite
