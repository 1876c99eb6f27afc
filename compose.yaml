# The server on http://127.0.0.1:8000, with PostgreSQL, Redis and one validation worker.
# `--profile tuning` adds a worker that tunes.
name: tophub

x-settings: &settings
  TOPHUB_DATABASE: postgresql://tophub@postgres/tophub
  TOPHUB_BROKER: redis://redis:6379/0
  PGPASSWORD: ${POSTGRES_PASSWORD:-tophub}

x-tophub: &tophub
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

services:
  server:
    <<: *tophub
    build: .
    command: [serve, --host, 0.0.0.0, --workers, "2"]
    environment:
      <<: *settings
      # If this is empty, the first start writes a token into the volume.
      TOPHUB_ADMIN_TOKEN: ${TOPHUB_ADMIN_TOKEN:-}
      TOPHUB_AUTO_TUNE: ${TOPHUB_AUTO_TUNE:-}
    ports: ["127.0.0.1:8000:8000"]
    networks: [outside, inside]
    volumes: ["data:/data"]
    # Longer than the 30 seconds that requests get to finish.
    stop_grace_period: 40s

  # It runs what users upload, so it has no admin token and no way out of the inner network.
  worker:
    <<: *tophub
    build:
      context: .
      args: {EXTRAS: "postgres,celery,validate"}
    command: [worker]
    environment: *settings
    networks: [inside]
    healthcheck: {disable: true}

  # It runs the functions that builds send. It holds a token, and no database password.
  tuner:
    <<: *tophub
    profiles: [tuning]
    build:
      context: .
      args: {EXTRAS: "celery,validate"}
    command: [worker, --backend, cpu]
    environment:
      TOPHUB_BROKER: redis://redis:6379/0
      TOPHUB_URL: http://server:8000
      TOPHUB_TOKEN: ${TOPHUB_WORKER_TOKEN:-}
      TOPHUB_RUN_META_SCHEDULE: "1"
    depends_on:
      server: {condition: service_healthy}
    networks: [inside]
    healthcheck: {disable: true}

  postgres:
    image: postgres:17-alpine
    # Each server process and each worker may open 40.
    command: [postgres, -c, max_connections=250]
    restart: unless-stopped
    environment:
      POSTGRES_USER: tophub
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-tophub}
    networks: [inside]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the first start runs a temporary server on the socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tophub]
      interval: 2s
      retries: 30

  # Jobs live in PostgreSQL, so Redis keeps nothing.
  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --save, ""]
    networks: [inside]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

networks:
  outside:
  inside:
    internal: true

volumes:
  data:
  postgres:
