FROM rust:1.95-slim-bookworm AS build
# libzmq is built from source, and is C++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
RUN cargo build --release --locked

FROM debian:bookworm-slim
COPY --from=build /src/target/release/moriio-proxy /usr/local/bin/moriio-proxy
COPY LICENSE THIRD-PARTY-NOTICES.md /usr/share/doc/moriio-proxy/
USER 65532:65532
EXPOSE 10001 36367
HEALTHCHECK --interval=10s --timeout=5s CMD ["moriio-proxy", "status", "--alive"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["moriio-proxy"]
