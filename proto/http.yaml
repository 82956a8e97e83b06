# The REST routes of kvrouter.v1.Router. Worker ids and adapter names may hold slashes.
type: google.api.Service
config_version: 3
http:
  rules:
    - {selector: kvrouter.v1.Router.Query, post: /v1/router/query, body: "*"}
    - {selector: kvrouter.v1.Router.Reserve, post: /v1/router/reservations, body: "*"}
    - {selector: kvrouter.v1.Router.PrefillDone, post: "/v1/router/reservations/{reservation_id}/prefill-done"}
    - {selector: kvrouter.v1.Router.Renew, post: "/v1/router/reservations/{reservation_id}/renew"}
    - {selector: kvrouter.v1.Router.Release, delete: "/v1/router/reservations/{reservation_id}"}
    - {selector: kvrouter.v1.Router.ListWorkers, get: /v1/router/workers}
    - {selector: kvrouter.v1.Router.AddWorker, post: /v1/router/workers, body: "*"}
    - {selector: kvrouter.v1.Router.RemoveWorker, delete: "/v1/router/workers/{id=**}"}
    - {selector: kvrouter.v1.Router.DrainWorker, post: "/v1/router/workers/{id=**}/drain"}
    - {selector: kvrouter.v1.Router.UndrainWorker, post: "/v1/router/workers/{id=**}/undrain"}
    - {selector: kvrouter.v1.Router.ExplainRequest, get: "/v1/router/requests/{request_id}"}
    - {selector: kvrouter.v1.Router.SummarizeMisses, get: /v1/router/misses}
    - {selector: kvrouter.v1.Router.Diagnose, post: /v1/router/doctor, body: "*"}
    - {selector: kvrouter.v1.Router.BackUpRegistry, get: /v1/router/registry}
    - {selector: kvrouter.v1.Router.RestoreRegistry, post: /v1/router/registry, body: "*"}
    - {selector: kvrouter.v1.Router.AddLora, post: /v1/loras, body: "*"}
    - {selector: kvrouter.v1.Router.RemoveLora, delete: "/v1/loras/{lora_name=**}"}
    - {selector: kvrouter.v1.Router.ListLoras, get: /v1/loras}
    - {selector: kvrouter.v1.Router.GetLoraHistory, get: "/v1/loras/{lora_name=**}/history"}
    - {selector: kvrouter.v1.Router.RollbackLora, post: "/v1/loras/{lora_name=**}/rollback", body: "*"}
    - {selector: kvrouter.v1.Router.SetLoraCanary, post: "/v1/loras/{lora_name=**}/canary", body: "*"}
    - {selector: kvrouter.v1.Router.PromoteLora, post: "/v1/loras/{lora_name=**}/promote", body: "*"}
    - {selector: kvrouter.v1.Router.AbortLora, post: "/v1/loras/{lora_name=**}/abort", body: "*"}
    - {selector: kvrouter.v1.Router.KeepLora, post: "/v1/loras/{lora_name=**}/keep", body: "*"}
    - {selector: kvrouter.v1.Router.PruneLoras, post: /v1/router/prune-loras, body: "*"}
    - {selector: kvrouter.v1.Router.SetAlias, post: /v1/aliases, body: "*"}
    - {selector: kvrouter.v1.Router.RemoveAlias, delete: "/v1/aliases/{name=**}"}
    - {selector: kvrouter.v1.Router.ListAliases, get: /v1/aliases}
    - {selector: kvrouter.v1.Router.ListSides, get: /v1/router/sides}
