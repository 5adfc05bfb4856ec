# One server with TLS and login, and a worker for a stream job. See docs/deploy.md.
name: plait

x-plait: &plait
  build: { context: .., dockerfile: deploy/Dockerfile }
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes the certificates and the first user, once. The server gets a copy of all but the authority's key.
  init:
    <<: *plait
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /etc/plait/plait.toml || plait init /etc/plait --host "server,$$PUBLIC_HOST"
        cd /etc/plait
        for name in *; do
          if test "$$name" != ca.key; then
            cp -p "$$name" /var/lib/plait/.new
            mv /var/lib/plait/.new "/var/lib/plait/$$name"
          fi
        done
    environment:
      PUBLIC_HOST: ${PLAIT_HOST:-localhost}
    volumes: ["secrets:/etc/plait", "server-secrets:/var/lib/plait"]

  server:
    <<: *plait
    hostname: server  # with a new name for each container, it would take its disk for a snapshot
    depends_on:
      init: { condition: service_completed_successfully }
    environment:
      PLAIT_ADVERTISE: ${PLAIT_HOST:-localhost}:9092
      PLAIT_LOGIN: /etc/plait/client.toml  # for the health check, and `docker compose exec`
    ports: ["${PLAIT_BIND:-127.0.0.1}:9092:9092", "${PLAIT_BIND:-127.0.0.1}:9093:9093"]
    volumes: ["data:/var/lib/plait", "server-secrets:/etc/plait:ro"]
    healthcheck:
      test: [CMD, plait, status]
      interval: 10s
      start_period: 1m
    restart: unless-stopped
    stop_grace_period: 30s

  # Gives the worker a user that may run its job, and nothing else.
  enrol:
    <<: *plait
    profiles: [job]
    depends_on:
      server: { condition: service_healthy }
    entrypoint: [sh, -ec]
    command:
      - |
        umask 077
        cd /var/lib/plait
        cp /etc/plait/ca.pem .
        test -s password || plait user add totals >password
        plait user grant totals read topic:orders
        plait user grant totals read,write job:totals 'topic:totals*'
    environment:
      PLAIT_SERVER: server:9092
      PLAIT_LOGIN: /etc/plait/client.toml
    volumes: ["worker-login:/var/lib/plait", "server-secrets:/etc/plait:ro"]

  worker:
    <<: *plait
    profiles: [job]
    depends_on:
      enrol: { condition: service_completed_successfully }
    command: [run, /jobs/job.py]
    environment:
      PLAIT_SERVER: server:9092
      PLAIT_USER: totals
      PLAIT_PASSWORD_FILE: /etc/plait/password
      PLAIT_CA: /etc/plait/ca.pem
      TMPDIR: /var/lib/plait  # for state that does not fit in memory
    volumes: ["worker-login:/etc/plait:ro", "../examples/shop/totals.py:/jobs/job.py:ro"]
    restart: unless-stopped

volumes:
  data:
  secrets:
  server-secrets:
  worker-login:
