TOOLS := $(CURDIR)/.tools/bin
CHECKERS := $(CURDIR)/.tools/checkers/bin
export PATH := $(TOOLS):$(PATH)
# Only the race detector needs cgo. One setting for all else lets the targets share compiled packages.
export CGO_ENABLED := 0

# .ci/run wraps this, to see which tests are skipped.
GO_TEST ?= go test

.PHONY: help build test test-portable bench lint generate check-generated

help: ## list the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 26

build: ## build bin/kvrouter
	go build -o bin/kvrouter ./cmd/kvrouter

test: ## run the tests with the race detector; needs only Go and a C compiler
	CGO_ENABLED=1 $(GO_TEST) -race ./...

# The packages that have assembly, and those that call them.
VECTOR_PACKAGES := $(addprefix ./internal/,jsonscan tokenizer openai jinja prompt)

test-portable: ## test the portable Go that other processors run in place of the x86-64 vector code
	$(GO_TEST) -tags purego $(VECTOR_PACKAGES)
	GOARCH=arm64 go vet ./internal/jsonscan ./internal/tokenizer

bench: ## run the Go benchmarks that need no outside data, on one core
	go test -p 1 -run '^$$' -bench . -skip '^Benchmark(Index|FirstTurn)$$|^BenchmarkNextTurn$$/^(qwen3|llama3_1|gemma3)$$' -benchmem -cpu 1 ./internal/...

# A cached finding keeps its absolute path, so in a cache that checkouts share it is judged by another checkout's files.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint$(CURDIR)
lint: $(CHECKERS)/.installed ## run go vet and golangci-lint, which enforces the layers
	go vet -tags chaos,load,upgrade ./...
	$(CHECKERS)/golangci-lint run

PLUGINS := $(addprefix $(TOOLS)/,protoc-gen-go protoc-gen-go-grpc protoc-gen-grpc-gateway protoc-gen-openapiv2)
GENERATORS := $(CHECKERS)/.installed $(PLUGINS)
GENERATED := api/kvrouter api/kvrouter.swagger.json internal/fleet/fleetpb

# $(call generate-into,DIR)
define generate-into
	$(CHECKERS)/buf generate proto --template proto/buf.gen.yaml --output $(1)
	$(CHECKERS)/buf generate proto --template proto/buf.openapi.yaml --path proto/kvrouter/v1 --output $(1)
endef

generate: $(GENERATORS) ## regenerate the code for proto/
	$(call generate-into,.)

check-generated: $(GENERATORS) ## fail if the generated code is not current
	$(CHECKERS)/buf lint proto
	rm -rf .tools/generated
	$(call generate-into,.tools/generated)
	for path in $(GENERATED); do diff -r $$path .tools/generated/$$path || exit 1; done

# These two come built, because compiling them takes minutes.
$(CHECKERS)/.installed:
	micromamba create --yes --quiet --prefix $(dir $(CHECKERS)) --channel conda-forge buf=1.66.0 golangci-lint=2.12.2
	touch $@

package.protoc-gen-go := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
package.protoc-gen-go-grpc := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
package.protoc-gen-grpc-gateway := github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-grpc-gateway@v2.34.0
package.protoc-gen-openapiv2 := github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-openapiv2@v2.34.0

$(PLUGINS):
	GOBIN=$(TOOLS) go install $(package.$(@F))

include mk/*.mk
