# The server, as a node or a gateway:   docker build --tag aenv .
# An etcd for it:                       docker build --tag aenv-etcd --target etcd .

FROM rust:1.95-bookworm AS build
RUN command -v npm || { apt-get update && apt-get install --yes --no-install-recommends npm; }
COPY . /source
RUN cargo install --locked --path /source/orchestrator/cli --root /built

FROM debian:bookworm-slim AS etcd
RUN apt-get update && apt-get install --yes --no-install-recommends etcd-client etcd-server \
    && rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["etcd"]

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends \
    ca-certificates curl debian-archive-keyring e2fsprogs gpg kmod mmdebstrap nftables xz-utils zstd \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /built/bin/ /usr/bin/
# A node makes its guests' kernel and base disk at its first start, and keeps them with its data.
ENV AENV_CACHE_DIR=/var/lib/aenv/images
VOLUME /var/lib/aenv
EXPOSE 8000
ENTRYPOINT ["aenv-server"]
CMD ["--listen", "0.0.0.0:8000"]
