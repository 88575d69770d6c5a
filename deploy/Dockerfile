# Build from the repository root: docker build --file deploy/Dockerfile --tag weir .

ARG BUILD_IMAGE=rust:1.100-slim-trixie
# The binary is static, so any base image works. For debugging, set RUNTIME_IMAGE to an image with a shell.
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# With --target, RUSTFLAGS does not apply to build scripts and procedural macros, which cannot be linked statically.
RUN target="$(rustc --print host-tuple)" \
    && RUSTFLAGS="-C target-feature=+crt-static" CARGO_PROFILE_RELEASE_STRIP=symbols \
        cargo build --locked --release --bin weir --target "$target" \
    && install -D "target/$target/release/weir" /out/weir \
    && install -d /out/lib/weir

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/weir /usr/local/bin/weir
# Root CA certificates, for verifying MSK brokers and STS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build --chown=65532:65532 /out/lib/ /var/lib/
# The user id is numeric, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV WEIR__STATE_DIR=/var/lib/weir
# The only directory that weir writes to, so the root filesystem can be read-only.
VOLUME /var/lib/weir
EXPOSE 19090 19092 19100-19196
HEALTHCHECK --interval=10s --timeout=3s --start-period=5s CMD ["/usr/local/bin/weir", "health"]
ENTRYPOINT ["/usr/local/bin/weir"]
CMD ["run", "--config", "/etc/weir/weir.toml"]
