.PHONY: bench-routing bench-index

bench-routing: ## compare the policies' capacity in simulation; needs Mooncake's traces under KVROUTER_TEST_DATA
	go test -count=1 -timeout 30m -v -run '^TestRoutingOn' ./internal/replay -measure

bench-index: ## measure the mirror and the index on one core; needs Mooncake's traces under KVROUTER_TEST_DATA
	go test -v -run '^$$' -bench '^BenchmarkIndex$$' -benchtime 2x -cpu 1 ./internal/replay
