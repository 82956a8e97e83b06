# The status page in headless Chromium, the alert rules in promtool, and the long run of eviction races.
# Where chromium or promtool is not on the PATH, Debian's is fetched.
BROWSER_DIR := $(CURDIR)/.tools/browser
BROWSER_NODE := NODE_PATH=$(BROWSER_DIR)/node_modules node
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)
PROMTOOL := $(or $(shell command -v promtool),$(TOOLS)/promtool)

$(BROWSER_DIR)/.installed: test/browser/package.json
	mkdir -p $(BROWSER_DIR)
	cp $< $(BROWSER_DIR)
	npm install --prefix $(BROWSER_DIR) --no-audit --no-fund --ignore-scripts
	touch $@

$(TOOLS)/promtool:
	$(AS_ROOT) apt-get update -qq
	mkdir -p $(TOOLS) .tools/prometheus
	cd .tools/prometheus && apt-get download -qq prometheus && dpkg -x prometheus_*.deb . && mv usr/bin/promtool $@
	rm -r .tools/prometheus

.PHONY: chromium test-browser screenshot test-alerts test-soak
chromium:
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null || \
		{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core; }

test-browser: chromium $(BROWSER_DIR)/.installed build ## test the status page and calls across origins in headless Chromium (Node.js 20+; CHROMIUM names another binary)
	$(BROWSER_NODE) --test $(NODE_TEST_FLAGS) test/browser/*.test.cjs

screenshot: chromium $(BROWSER_DIR)/.installed build ## take docs/images/status-page.png again, under a minute of simulated traffic
	$(BROWSER_NODE) test/browser/screenshot.cjs docs/images/status-page.png

test-alerts: $(PROMTOOL) ## run the alert rules on made-up series, in promtool
	$(PROMTOOL) test rules deploy/prometheus/alerts_test.yaml

test-soak: ## send 10,000 requests through a healthy fleet under eviction pressure and under overload, which must raise no problem
	KVROUTER_SOAK=1 go test -count=1 -run 'TestEvictionRaces|EjectNobody' -v ./test/e2e
