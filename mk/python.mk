PYTHON_VENV := .tools/python
PYTHON_BIN := $(PYTHON_VENV)/bin
PIP_INSTALL := $(PYTHON_BIN)/pip install --quiet --disable-pip-version-check

PYTHON_FILES = $(shell find api cmd deploy examples internal test -name '*.py' -not -path '*/.*')
PYTHON_SOURCES = $(foreach file,$(PYTHON_FILES),$(if $(filter test_%.py conftest.py,$(notdir $(file))),,$(file)))
# Scripts import their neighbours, and names repeat between folders, so mypy takes one folder at a time.
PYTHON_FOLDERS = $(sort $(dir $(PYTHON_SOURCES)))

$(PYTHON_VENV)/.installed: api/python/requirements-dev.txt
	python3 -m venv $(PYTHON_VENV)
	$(PIP_INSTALL) --requirement $<
	touch $@

.PHONY: lint-python test-python
lint-python: $(PYTHON_VENV)/.installed ## run ruff on all Python, and mypy on all but the tests
	$(PYTHON_BIN)/ruff check --output-format concise api cmd deploy examples internal test
	@status=0; for folder in $(PYTHON_FOLDERS); do \
		echo "mypy $$folder"; \
		$(PYTHON_BIN)/mypy --config-file api/python/mypy.ini \
			$$(find $$folder -maxdepth 1 -name '*.py' -not -name 'test_*' -not -name conftest.py) || status=1; \
	done; exit $$status

test-python: $(PYTHON_VENV)/.installed build ## install the Python client, and test it and its example against the binary
	$(PIP_INSTALL) --force-reinstall --no-deps ./api/python
	$(PYTHON_BIN)/pytest -q --tb=short $(PYTEST_FLAGS) api/python/tests test/tree
