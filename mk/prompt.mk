TRANSFORMERS_VENV := $(CURDIR)/.tools/parity/transformers

$(TRANSFORMERS_VENV)/ready: internal/jinja/testdata/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

test-parity: $(TRANSFORMERS_VENV)/ready

.PHONY: fuzz-prompt
fuzz-prompt: ## fuzz the template engine and the readers of requests, for 30 seconds each
	go test -run '^$$' -fuzz FuzzTemplate -fuzztime 30s ./internal/jinja
	go test -run '^$$' -fuzz FuzzDecode -fuzztime 30s ./internal/jinja
	go test -run '^$$' -fuzz FuzzRequest -fuzztime 30s ./internal/prompt
