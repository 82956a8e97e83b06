version: v2
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=github.com/kvrouter/kvrouter
  - local: protoc-gen-go-grpc
    out: .
    opt: module=github.com/kvrouter/kvrouter
  - local: protoc-gen-grpc-gateway
    out: .
    strategy: all
    opt: [module=github.com/kvrouter/kvrouter, grpc_api_configuration=proto/http.yaml]
