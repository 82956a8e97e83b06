.PHONY: fuzz-events
fuzz-events: ## fuzz the readers of engine events and of checkpoints, for 30 seconds each
	go test -run '^$$' -fuzz FuzzEvents -fuzztime 30s ./internal/engine/packed
	go test -run '^$$' -fuzz FuzzPolledEvents -fuzztime 30s ./internal/engine/trtllm
	go test -run '^$$' -fuzz FuzzCheckpoint -fuzztime 30s ./internal/agent/feed
	go test -run '^$$' -fuzz FuzzRestore -fuzztime 30s ./internal/agent/mirror
