FROM debian:bookworm-slim
WORKDIR /app
COPY total total
