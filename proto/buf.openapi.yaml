version: v2
plugins:
  - local: protoc-gen-openapiv2
    out: api
    strategy: all
    opt:
      - grpc_api_configuration=proto/http.yaml
      - openapi_configuration=proto/openapi.yaml
      - json_names_for_fields=false
      - openapi_naming_strategy=simple
      - allow_merge=true
      - merge_file_name=kvrouter
