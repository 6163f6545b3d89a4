# The disk on which `aenv build --compose` runs a project: Docker's engine, Compose, and an account that
# may use them. It is compiled into the server. `--image` replaces the first line's image.
FROM debian:13-slim
USER root
RUN if ! { for p in containerd dockerd jq sudo; do command -v $p || exit; done && docker compose version; } | grep -q Compose; then \
        apt-get update && \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            ca-certificates curl docker-buildx docker-cli docker-compose docker.io jq sudo && \
        apt-get clean && rm -rf /var/lib/apt/lists/*; \
    fi
RUN { id user || useradd --create-home --shell /bin/bash user; } >/dev/null 2>&1 && \
    groupadd --force --system docker && usermod --append --groups docker user && \
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user
