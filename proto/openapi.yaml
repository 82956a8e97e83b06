openapiOptions:
  file:
    - file: kvrouter/v1/loras.proto
      option:
        info: {title: kvrouter admin API, version: v1}
        securityDefinitions:
          security:
            token: {type: TYPE_API_KEY, in: IN_HEADER, name: Authorization, description: "Bearer TOKEN, where tokens are configured"}
        security:
          - securityRequirement: {token: {}}
