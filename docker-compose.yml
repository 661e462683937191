services:
  firstseen:
    build: .
    image: firstseen:local
    ports:
      - "127.0.0.1:${FIRSTSEEN_PORT:-7331}:7331"
    environment:
      # Only this machine and the containers of this project can connect. Before you publish the
      # port on another address, remove this line and set tokens.
      - FIRSTSEEN_ALLOW_ANONYMOUS=true
      # Passed on when they are set in your shell or in .env.
      - FIRSTSEEN_WORKER_TOKEN
      - FIRSTSEEN_ADMIN_TOKEN
    volumes:
      - data:/data
    restart: unless-stopped
    # A clean stop saves the filters, which spares the next start a rebuild.
    stop_grace_period: 1m
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

  # `docker compose --profile demo up` adds a generated site and three Scrapy workers.
  demo-site:
    profiles: [demo]
    build: &demo-build
      context: clients/python
      dockerfile: demo/Dockerfile
    command: python3 website.py --host 0.0.0.0 --pages ${DEMO_PAGES:-2000}
    init: true
    ports:
      - "127.0.0.1:${DEMO_PORT:-8000}:8000"
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 2s
      retries: 30

  demo-worker:
    profiles: [demo]
    build: *demo-build
    command: >-
      scrapy runspider spider.py --loglevel INFO
      -a site=http://demo-site:8000 -a pages=${DEMO_PAGES:-2000}
    environment:
      - FIRSTSEEN_SERVER=http://firstseen:7331
      - FIRSTSEEN_WORKER_TOKEN
    deploy:
      replicas: 3
    depends_on:
      firstseen:
        condition: service_started
      demo-site:
        condition: service_healthy

volumes:
  data:
