TRANSFORMERS_VENV := $(CURDIR)/.tools/parity/transformers

$(TRANSFORMERS_VENV)/ready: internal/jinja/testdata/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

test-parity: $(TRANSFORMERS_VENV)/ready
