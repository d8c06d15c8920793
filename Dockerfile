ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM $RUST_IMAGE AS build
# libzmq is built from source, and is C++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
ARG PROFILE=dist
RUN cargo install --locked --profile "$PROFILE" --path . --root /out --target-dir /tmp/target \
    && rm -rf /tmp/target

FROM $BASE_IMAGE
COPY --from=build /out/bin/moriio-proxy /usr/local/bin/moriio-proxy
# For an https:// collector of spans.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY tools/healthcheck.sh /usr/local/bin/moriio-proxy-healthcheck
COPY LICENSE THIRD-PARTY-NOTICES.md /usr/share/doc/moriio-proxy/
RUN install -d -o 65532 -g 65532 /var/lib/moriio-proxy
ENV MORIIO_PROXY_STATE_DIR=/var/lib/moriio-proxy
VOLUME /var/lib/moriio-proxy
USER 65532:65532
EXPOSE 10001 36367
HEALTHCHECK --interval=10s --timeout=5s CMD ["moriio-proxy-healthcheck"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["moriio-proxy"]
