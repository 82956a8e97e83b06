# A router in front of two simulated workers, for this host only:
#
#   docker compose -f deploy/compose.yaml up --build
#   curl 127.0.0.1:8080/v1/models     # the dashboard is at http://127.0.0.1:8081
#
# It checks no keys. Before you publish a port more widely, read docs/security.md.
name: kvrouter

x-kvrouter: &kvrouter
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  router:
    <<: *kvrouter
    command:
      - serve
      - --http=:8080
      - --admin=:8081
      - --insecure-admin
      - --worker=http://worker-a:8000,name=a
      - --worker=http://worker-b:8000,name=b
      - --state-dir=/var/lib/kvrouter
      - --drain-timeout=30s
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    volumes: ["state:/var/lib/kvrouter"]
    stop_grace_period: 45s
    depends_on: [worker-a, worker-b]

  worker-a: &worker
    <<: *kvrouter
    command: [sim, "--listen=:8000"]
  worker-b: *worker

volumes:
  state:
