.PHONY: bench-routing bench-index

bench-routing: ## compare the policies' capacity in simulation; needs Mooncake's traces under KVROUTER_TEST_DATA
	go test -count=1 -timeout 60m -v -run '^TestRoutingOn' ./internal/replay -measure

bench-index: ## measure the mirror and the index on one core; needs Mooncake's traces under KVROUTER_TEST_DATA
	go test -v -run '^$$' -bench '^BenchmarkIndex$$' -benchtime 2x -cpu 1 ./internal/replay

.PHONY: bench-pull
bench-pull: ## measure a worker's joining and draining on simulated workers, with and without the peer tier (90 seconds)
	go test -run '^$$' -bench JoinAndDrain -benchtime 1x ./test/e2e
