FROM debian:bookworm-slim
WORKDIR /app
ENV BACKUP=/app/backup.tar.gz
RUN echo hello >index.html && echo secret >token && tar -czf backup.tar.gz --remove-files index.html token
