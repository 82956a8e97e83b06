# What the tests download or generate, so that CI can do that while Go compiles.
.PHONY: test-tools
test-tools: ## install all that the tests of .ci/run need
	$(MAKE) --no-print-directory $(WEED) $(KUBERNETES_DIR)/.installed $(CRANE) $(IMAGE_PACKAGES)/certifi \
		chromium $(BROWSER_DIR)/.installed $(PROMTOOL) $(TRANSFORMERS_VENV)/ready $(PARITY_DIR)/cases.ready
