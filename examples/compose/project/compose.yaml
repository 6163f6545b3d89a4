# An ordinary Compose project. Its health checks are far apart, since each takes seconds on an emulated node.
name: shop

services:
  db:
    image: ${REGISTRY:?name the registry that has the images}/postgres:17
    env_file: db.env
    volumes:
      - data:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 10m
      start_period: 10m
      start_interval: 15s

  migrate:
    image: ${REGISTRY}/postgres:17
    env_file: db.env
    command: sh -c 'PGPASSWORD=$$POSTGRES_PASSWORD psql -h db -U postgres -v ON_ERROR_STOP=1 -f /schema.sql'
    volumes:
      - ./schema.sql:/schema.sql:ro
    depends_on:
      db:
        condition: service_healthy

  web:
    build:
      context: web
      args:
        BASE: ${REGISTRY}/python:3.13
    env_file: db.env
    ports:
      - ${WEB_PORT}:8000
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/orders"]
      interval: 10m
      start_period: 10m
      start_interval: 15s
    depends_on:
      migrate:
        condition: service_completed_successfully

volumes:
  data:
