# The init container of redirect.yaml. Build from the repository root:
# docker build --file deploy/sidecar/redirect.Dockerfile --tag weir-redirect:0.1.0 deploy/sidecar

FROM debian:trixie-slim
RUN apt-get update && apt-get install --yes --no-install-recommends nftables && rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["nft"]
