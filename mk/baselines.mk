# Each folder under BASELINES_DIR replaces one hand-written file with calls to a library, through go build's -overlay.
BASELINES_DIR := test/peers/testdata/baselines
BASELINES_BUILD := $(CURDIR)/.tools/baselines
COST_BASELINES := net http-transport
QUERY_BASELINES := protojson-ids protojson-answer gateway-route
INDEX_BASELINES := mirror-map index-map
overlays = $(patsubst %,$(BASELINES_BUILD)/%.json,$(1))

.PHONY: bench-baselines bench-baselines-cost bench-baselines-query bench-baselines-index check-baselines
bench-baselines: ## measure what each hand-written replacement for a library saves; needs what bench-peers and bench-index do
	$(MAKE) --no-print-directory -j1 bench-baselines-cost bench-baselines-query bench-baselines-index

bench-baselines-cost: $(call overlays,$(COST_BASELINES))
bench-baselines-query: $(call overlays,$(QUERY_BASELINES))
bench-baselines-cost bench-baselines-query: bench-baselines-%: peers-binaries $(CURDIR)/.tools/peers/inputs.ready
	set -e; for name in $(baselines); do go build -overlay $(call overlays,$$name) -o $(PEERS_DIR)/$$name ./cmd/kvrouter; done
	$(RUN_PEERS) $(addprefix -baseline ,$(baselines)) -rounds 7 -cases '^1,000|streams' $(PEERS_FLAGS) $*
baselines = $(basename $(notdir $(filter %.json,$^)))

bench-baselines-index: $(call overlays,$(INDEX_BASELINES))
	set -e; for round in 1 2 3; do for overlay in "" $^; do \
		echo "==> $${overlay:-kvrouter}"; \
		go test -overlay "$$overlay" -run '^$$' -bench '^BenchmarkIndex$$/^(mirror.)?index$$' -benchtime 1x -cpu 1 ./internal/replay; \
	done; done

check-baselines: $(call overlays,$(COST_BASELINES) $(QUERY_BASELINES) $(INDEX_BASELINES)) ## fail if a baseline no longer compiles
	set -e; for overlay in $^; do \
		go build -overlay $$overlay $$(cd $(BASELINES_DIR)/$$(basename $$overlay .json) && dirname $$(find . -name '*.go')); \
	done

$(BASELINES_BUILD)/%.json: FORCE
	@mkdir -p $(@D)
	@cd $(BASELINES_DIR)/$* && file=$$(find internal -name '*.go') && test -f $(CURDIR)/$$file && \
		echo "{\"Replace\": {\"$$file\": \"$$PWD/$$file\"}}" > $@
FORCE:
