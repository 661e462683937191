ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# Tests, benchmarks and examples are not in the build context, so their sections leave the manifest.
FROM ${RUST_IMAGE} AS manifest
COPY Cargo.toml /full.toml
RUN awk '/^\[/ { skip = /^\[\[(test|bench|example)\]\]/ } !skip && /^[^#]/' /full.toml > /Cargo.toml

FROM ${RUST_IMAGE} AS build
ARG PROFILE=release
WORKDIR /src

# The dependencies get a layer of their own, built against an empty program.
COPY --from=manifest /Cargo.toml ./
COPY Cargo.lock ./
RUN mkdir src && touch src/lib.rs && echo 'fn main() {}' > src/main.rs \
    && cargo build --locked --profile "$PROFILE"

COPY config config
COPY src src
# Cargo goes by file times, and the real sources may be older than the empty ones.
RUN touch src/lib.rs src/main.rs \
    && cargo install --locked --profile "$PROFILE" --path . --root /out

FROM ${RUNTIME_IMAGE}
RUN useradd --uid 10001 --user-group --home-dir /data --shell /usr/sbin/nologin firstseen \
    && install -d -o firstseen -g firstseen -m 700 /data
# For rediss:// stores.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/firstseen /usr/local/bin/

USER 10001:10001
# The default data folder is relative, so it lies in the volume: /data/firstseen-data.
WORKDIR /data
VOLUME /data
# The rest of the file system may be read-only.
ENV TMPDIR=/data
# On this address the server starts only with tokens or FIRSTSEEN_ALLOW_ANONYMOUS=true.
ENV FIRSTSEEN_LISTEN=0.0.0.0:7331
EXPOSE 7331
HEALTHCHECK --interval=5s --timeout=10s --start-period=30s CMD ["firstseen", "health"]
ENTRYPOINT ["firstseen"]
CMD ["serve"]
