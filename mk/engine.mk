# Tests against real vLLM. The environment is about 9 GB, because vLLM's wheel depends on CUDA libraries.
ENGINE_VENV := .tools/vllm
ENGINE_PYTHON := $(ENGINE_VENV)/bin/python

$(ENGINE_VENV)/.installed: test/engine/requirements.txt test/engine/plugin/pyproject.toml
	python3 -m venv $(ENGINE_VENV)
	$(ENGINE_PYTHON) -m pip install --quiet uv
	$(ENGINE_VENV)/bin/uv pip install --quiet --native-tls --python $(ENGINE_PYTHON) \
		--requirement test/engine/requirements.txt --editable test/engine/plugin
	touch $@

.PHONY: test-engine capture-engine
test-engine: $(ENGINE_VENV)/.installed ## test against real vLLM servers on the CPU (Linux, Python 3.11+, 9 GB)
	go build -o bin/kvrouter ./cmd/kvrouter
	$(ENGINE_PYTHON) -m pytest test/engine $(PYTEST_FLAGS)

capture-engine: $(ENGINE_VENV)/.installed ## record real vLLM's events and replies again, as test data
	$(ENGINE_PYTHON) test/engine/capture.py internal/engine/vllm/testdata/captured
