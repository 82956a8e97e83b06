# Tests against real vLLM and SGLang. vLLM's environment is about 9 GB, because its wheel depends on CUDA libraries.
ENGINE_VENV := .tools/vllm
ENGINE_PYTHON := $(ENGINE_VENV)/bin/python
# Where Python may not write bytecode, every server would compile its modules again.
UV_INSTALL := $(ENGINE_VENV)/bin/uv pip install --quiet --system-certs --compile-bytecode

$(ENGINE_VENV)/.installed: test/engine/requirements.txt test/engine/plugin/pyproject.toml
	python3 -m venv $(ENGINE_VENV)
	$(ENGINE_PYTHON) -m pip install --quiet uv==0.14.0
	$(UV_INSTALL) --python $(ENGINE_PYTHON) \
		--requirement test/engine/requirements.txt --editable test/engine/plugin
	$(UV_INSTALL) --python $(ENGINE_PYTHON) --no-deps nixl==1.5.2 nixl-cu13==1.5.2
	touch $@

# SGLang's environment holds only what vLLM's lacks, and finds torch and the rest there through a .pth file.
SGLANG_VENV := .tools/sglang
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'

$(SGLANG_VENV)/.installed: test/engine/sglang-requirements.txt $(ENGINE_VENV)/.installed
	python3 -m venv --clear --without-pip $(SGLANG_VENV)
	$(ENGINE_PYTHON) $(SITE_PACKAGES) > "$$($(SGLANG_VENV)/bin/python $(SITE_PACKAGES))/vllm.pth"
	$(UV_INSTALL) --python $(SGLANG_VENV)/bin/python --no-deps --requirement $<
	$(UV_INSTALL) --python $(SGLANG_VENV)/bin/python IPython openai==2.8.0
	touch $@

OLD_SGLANG := .tools/sglang-old

$(OLD_SGLANG)/.installed: test/engine/sglang-old-requirements.txt $(SGLANG_VENV)/.installed
	rm -rf $(OLD_SGLANG)
	$(UV_INSTALL) --python $(SGLANG_VENV)/bin/python --no-deps --target $(OLD_SGLANG) --requirement $<
	touch $@

.PHONY: test-engine capture-engine
test-engine: $(OLD_SGLANG)/.installed ## test against real vLLM and SGLang servers on the CPU (Linux, Python 3.11+, 9 GB)
	go build -o bin/kvrouter ./cmd/kvrouter
	$(ENGINE_PYTHON) -m pytest test/engine $(PYTEST_FLAGS)

capture-engine: $(SGLANG_VENV)/.installed ## record the real engines' events and replies again, as test data
	$(ENGINE_PYTHON) test/engine/capture.py internal/engine/vllm/testdata/captured
	$(ENGINE_PYTHON) test/engine/capture_pull.py internal/engine/vllm/testdata/captured/events-pull.json
	$(ENGINE_PYTHON) test/engine/capture_vision.py internal/engine/vllm/testdata/captured/vision.json
	$(ENGINE_PYTHON) test/engine/capture_sglang.py internal/prompt/testdata/sglang.jsonl internal/engine/sglang/testdata/server-events.json
