SEEDS ?= 10000
FUZZTIME ?= 30s

.PHONY: test-simulation test-chaos test-load bench-scale fuzz

test-simulation: ## run SEEDS (10,000) simulated fleets through lost messages and restarts
	go test -count 1 -timeout 1h -v -run TestAfterQuiet ./test/simulation -seeds $(SEEDS)
	go test -count 1 -run TestASearchDecides ./internal/router/pool -search-steps 1000

test-chaos: ## kill workers, agents, routers and NATS servers under load, as real processes
	$(GO_TEST) -count 1 -tags chaos -v ./test/chaos

test-load: build ## hold a real router to its bounds on memory and to fair share (Linux, minutes, 4 GiB)
	go test -count 1 -timeout 1h -tags load -v ./test/load

bench-scale: ## measure memory, start-up, queries and replicas with up to 10,000 workers (Linux, 8 GiB)
	go test -run '^$$' -bench LargeFleet -benchtime 5000x ./internal/router/pool
	go test -run '^$$' -bench . -benchtime 1x -timeout 30m ./test/scale

fuzz: ## run every fuzz target for FUZZTIME (30s)
	@set -e; for dir in $$(go list -f '{{.Dir}}' ./...); do \
		for target in $$(sed -n 's/^func \(Fuzz[A-Za-z0-9_]*\)(.*/\1/p' $$dir/*.go); do \
			echo "==> $$target in $${dir#$(CURDIR)/}"; \
			go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 5s $$dir; \
		done; \
	done
