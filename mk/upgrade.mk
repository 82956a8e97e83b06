# The latest release, which this code must replace without a surprise. The folder holds its source and its binary.
RELEASE := 5016488
RELEASE_DIR := $(CURDIR)/.tools/release/$(RELEASE)

$(RELEASE_DIR)/bin/kvrouter:
	@git cat-file -e '$(RELEASE)^{commit}' 2>/dev/null || \
		{ echo "the upgrade tests build the release from commit $(RELEASE), which this clone lacks; run git fetch --unshallow"; exit 1; }
	rm -rf $(RELEASE_DIR)
	mkdir -p $(RELEASE_DIR)
	git archive $(RELEASE) | tar -x -C $(RELEASE_DIR)
	cd $(RELEASE_DIR) && go build -buildvcs=false -o bin/ ./cmd/kvrouter ./examples/scheduler-go ./examples/resolver

.PHONY: build-release test-upgrade
build-release: $(RELEASE_DIR)/bin/kvrouter

# The tests mostly wait for processes, so more of them run at once than there are cores.
test-upgrade: build build-release $(PYTHON_VENV)/.installed $(WEED) ## roll a fleet of the latest release to this code and back, and run that release's clients
	PATH="$(abspath $(PYTHON_BIN)):$(abspath $(dir $(WEED))):$$PATH" KVROUTER_RELEASE=$(RELEASE_DIR) \
		$(GO_TEST) -count 1 -parallel 8 -tags upgrade ./test/upgrade

.PHONY: pin
pin: $(PYTHON_VENV)/.installed ## add today's commands, routes, RPCs, metrics and client API to the lists of what was released
	KVROUTER_PIN=1 go test -count 1 -run '^TestEveryReleased' ./cmd/kvrouter
	KVROUTER_PIN=1 PYTHONPATH=api/python/src $(PYTHON_BIN)/pytest -q api/python/tests/test_released.py
