FROM debian:bookworm-slim
WORKDIR /app
RUN for n in $(seq 300); do echo "GET /item/$n $((n % 7 == 0 ? 503 : 200))"; done >requests.log
