# From the repository's root: docker build -f deploy/Dockerfile --build-arg VERSION=0.2.0 -t kvrouter:0.2.0 .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN --mount=type=cache,target=/go/pkg/mod go mod download
COPY api api
COPY cmd cmd
COPY internal internal
ARG TARGETOS TARGETARCH
# What "kvrouter version" prints. The build sees no Git history.
ARG VERSION=devel
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags="-s -X main.version=$VERSION" -o /out/kvrouter ./cmd/kvrouter
RUN mkdir /out/state

# Certificate authorities, time zones and a user, but no shell.
FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /out/kvrouter /kvrouter
# A named volume takes this folder's owner.
COPY --from=build --chown=65532:65532 /out/state /var/lib/kvrouter
ENV KVROUTER_STATE_DIR=/var/lib/kvrouter HF_HOME=/var/lib/kvrouter/huggingface
USER 65532:65532
EXPOSE 8080 8081 8082 4222
ENTRYPOINT ["/kvrouter"]
