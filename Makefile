TOOLS := $(CURDIR)/.tools/bin
export PATH := $(TOOLS):$(PATH)

.PHONY: help build test bench lint generate check-generated

help: ## list the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 26

build: ## build bin/kvrouter
	CGO_ENABLED=0 go build -o bin/kvrouter ./cmd/kvrouter

test: ## run the tests with the race detector; needs only Go and a C compiler
	go test -race ./...

bench: ## run the Go benchmarks on one core
	go test -p 1 -run '^$$' -bench . -benchmem -cpu 1 ./internal/...

lint: $(TOOLS)/golangci-lint ## run go vet and golangci-lint, which enforces the layers
	go vet ./...
	golangci-lint run

GENERATORS := $(addprefix $(TOOLS)/,buf protoc-gen-go protoc-gen-go-grpc protoc-gen-grpc-gateway protoc-gen-openapiv2)
GENERATED := api/kvrouter api/kvrouter.swagger.json internal/fleet/fleetpb

# $(call generate-into,DIR)
define generate-into
	buf generate proto --template proto/buf.gen.yaml --output $(1)
	buf generate proto --template proto/buf.openapi.yaml --path proto/kvrouter/v1 --output $(1)
endef

generate: $(GENERATORS) ## regenerate the code for proto/
	$(call generate-into,.)

check-generated: $(GENERATORS) ## fail if the generated code is not current
	buf lint proto
	rm -rf .tools/generated
	$(call generate-into,.tools/generated)
	for path in $(GENERATED); do diff -r $$path .tools/generated/$$path || exit 1; done

# Tools are installed one by one, because their requirements clash with ours and with each other's.
package.buf := github.com/bufbuild/buf/cmd/buf@v1.75.0
package.golangci-lint := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
package.protoc-gen-go := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
package.protoc-gen-go-grpc := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
package.protoc-gen-grpc-gateway := github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-grpc-gateway@v2.34.0
package.protoc-gen-openapiv2 := github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-openapiv2@v2.34.0

$(GENERATORS) $(TOOLS)/golangci-lint:
	GOBIN=$(TOOLS) go install $(package.$(@F))

include mk/*.mk
