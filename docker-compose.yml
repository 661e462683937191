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

volumes:
  data:
