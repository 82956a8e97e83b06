version: "2"

run:
  build-tags: [chaos, load, upgrade]

linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, forbidigo, misspell, nilerr, revive, unconvert, unparam, usestdlibvars]
  exclusions:
    presets: [std-error-handling]
    rules:
      # Only the pure core is barred from the clock.
      - linters: [forbidigo]
        path-except: ^internal/(block|worker|openai|jinja|tokenizer|index|scheduler|router/(pool|monitor|peers))/
      - linters: [forbidigo]
        path: _test\.go$
  settings:
    forbidigo:
      forbid:
        - pattern: ^(time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|NewTimer|NewTicker)|net\.(Dial|Listen).*|http\.(Get|Post|Client|DefaultClient))$
          msg: the core is handed the time, and touches no network
    misspell:
      mode: restricted
    # A package imports only itself, its sub-packages and lower layers; docs/architecture.md has the layers.
    depguard:
      rules:
        block:
          files: ["**/internal/block/**", "!$test"]
          list-mode: lax
          deny: &internal [{pkg: github.com/kvrouter/kvrouter/internal/, desc: it is not in a lower layer}]
          allow: [&block github.com/kvrouter/kvrouter/internal/block]
        apierror:
          files: ["**/internal/apierror/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&apierror github.com/kvrouter/kvrouter/internal/apierror]
        worker:
          files: ["**/internal/worker/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&worker github.com/kvrouter/kvrouter/internal/worker]
        jsonscan:
          files: ["**/internal/jsonscan/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&jsonscan github.com/kvrouter/kvrouter/internal/jsonscan]
        openai:
          files: ["**/internal/openai/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&openai github.com/kvrouter/kvrouter/internal/openai, *apierror, *jsonscan]
        jinja:
          files: ["**/internal/jinja/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&jinja github.com/kvrouter/kvrouter/internal/jinja, *jsonscan]
        tokenizer:
          files: ["**/internal/tokenizer/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&tokenizer github.com/kvrouter/kvrouter/internal/tokenizer]
        yamlfile:
          files: ["**/internal/yamlfile/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&yamlfile github.com/kvrouter/kvrouter/internal/yamlfile]
        rawsocket:
          files: ["**/internal/rawsocket/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&rawsocket github.com/kvrouter/kvrouter/internal/rawsocket]
        http1:
          files: ["**/internal/http1/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [github.com/kvrouter/kvrouter/internal/http1, *rawsocket]
        intake:
          files: ["**/internal/intake/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&intake github.com/kvrouter/kvrouter/internal/intake, *apierror]
        hub:
          files: ["**/internal/hub/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&hub github.com/kvrouter/kvrouter/internal/hub, *yamlfile, *block, *worker, *apierror, *openai, *jinja, *tokenizer]
        prompt:
          files: ["**/internal/prompt/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&prompt github.com/kvrouter/kvrouter/internal/prompt, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        index:
          files: ["**/internal/index/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&index github.com/kvrouter/kvrouter/internal/index, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        scheduler:
          files: ["**/internal/scheduler/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&scheduler github.com/kvrouter/kvrouter/internal/scheduler, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        engine:
          files: ["**/internal/engine/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&engine github.com/kvrouter/kvrouter/internal/engine, *rawsocket, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        lora:
          files: ["**/internal/lora/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&lora github.com/kvrouter/kvrouter/internal/lora, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        access:
          files: ["**/internal/access/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&access github.com/kvrouter/kvrouter/internal/access, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub]
        router:
          files: ["**/internal/router/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&router github.com/kvrouter/kvrouter/internal/router, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access]
        agent:
          files: ["**/internal/agent/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&agent github.com/kvrouter/kvrouter/internal/agent, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access]
        sim:
          files: ["**/internal/sim/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&sim github.com/kvrouter/kvrouter/internal/sim, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access]
        call:
          files: ["**/internal/call/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&call github.com/kvrouter/kvrouter/internal/call, *block, *worker, *apierror, *openai, *engine, *lora, *access, *router]
        explain:
          files: ["**/internal/explain/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&explain github.com/kvrouter/kvrouter/internal/explain, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim]
        state:
          files: ["**/internal/state/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&state github.com/kvrouter/kvrouter/internal/state, *lora, *router]
        discovery:
          files: ["**/internal/discovery/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&discovery github.com/kvrouter/kvrouter/internal/discovery, *worker, *apierror, *access, *agent]
        frontend:
          files: ["**/internal/frontend/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&frontend github.com/kvrouter/kvrouter/internal/frontend, *intake, *rawsocket, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain]
        extproc:
          files: ["**/internal/extproc/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&extproc github.com/kvrouter/kvrouter/internal/extproc, *apierror, *openai, *call]
        rpc:
          files: ["**/internal/rpc/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&rpc github.com/kvrouter/kvrouter/internal/rpc, *intake, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain, *discovery]
        dashboard:
          files: ["**/internal/dashboard/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&dashboard github.com/kvrouter/kvrouter/internal/dashboard, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain]
        fleet:
          files: ["**/internal/fleet/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&fleet github.com/kvrouter/kvrouter/internal/fleet, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain, *discovery]
        telemetry:
          files: ["**/internal/telemetry/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&telemetry github.com/kvrouter/kvrouter/internal/telemetry, *state, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain, *discovery]
        replay:
          files: ["**/internal/replay/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&replay github.com/kvrouter/kvrouter/internal/replay, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain]
        doctor:
          files: ["**/internal/doctor/**", "!$test"]
          list-mode: lax
          deny: *internal
          allow: [&doctor github.com/kvrouter/kvrouter/internal/doctor, *block, *worker, *apierror, *openai, *jinja, *tokenizer, *yamlfile, *hub, *prompt, *index, *scheduler, *engine, *lora, *access, *router, *call, *agent, *sim, *explain]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/kvrouter/kvrouter]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
