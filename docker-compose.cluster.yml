# A load balancer, two firstseen servers, and a Valkey cluster of three primaries with a replica
# each. See docs/scaling.md.
#
#   docker compose -f docker-compose.cluster.yml up

x-firstseen: &firstseen
  image: ${FIRSTSEEN_IMAGE:-firstseen:local}
  environment:
    - FIRSTSEEN_STORE=redis+cluster://valkey-1,valkey-2,valkey-3,valkey-4,valkey-5,valkey-6
    # Only this machine and the containers of this project can connect. Before you publish the
    # port on another address, remove this line and set tokens.
    - FIRSTSEEN_ALLOW_ANONYMOUS=true
    - FIRSTSEEN_WORKER_TOKEN
    - FIRSTSEEN_ADMIN_TOKEN
  networks: [default, store]
  depends_on:
    form-cluster: {condition: service_completed_successfully}
  restart: unless-stopped
  stop_grace_period: 1m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-valkey: &valkey
  image: ${VALKEY_IMAGE:-valkey/valkey:9}
  command: >
    valkey-server --dir /data --protected-mode no
    --appendonly yes --appendfsync always --maxmemory-policy noeviction
    --cluster-enabled yes --cluster-node-timeout 5000
    --cluster-replica-validity-factor 0 --cluster-allow-replica-migration no
    --repl-diskless-sync-delay 0
  restart: unless-stopped

services:
  balancer:
    image: ${HAPROXY_IMAGE:-haproxy:lts}
    command: haproxy -f /etc/haproxy.cfg
    volumes: ["./config/haproxy.cfg:/etc/haproxy.cfg:ro"]
    ports: ["127.0.0.1:${FIRSTSEEN_PORT:-7331}:7331"]
    depends_on: [firstseen-1, firstseen-2]
    restart: unless-stopped

  firstseen-1:
    <<: *firstseen
    build: .
  firstseen-2:
    <<: *firstseen
    # The image is the one that firstseen-1 builds.
    pull_policy: never

  # Joins the nodes at first start, and waits until the cluster is up.
  form-cluster:
    image: ${VALKEY_IMAGE:-valkey/valkey:9}
    networks: [store]
    depends_on: [valkey-1, valkey-2, valkey-3, valkey-4, valkey-5, valkey-6]
    command:
      - sh
      - -ec
      - |
        for n in 1 2 3 4 5 6; do
          until valkey-cli -h valkey-$$n ping | grep -q PONG; do sleep 0.5; done
          nodes="$$nodes ${STORE_NET:-172.29.73}.1$$n:6379"
        done
        if valkey-cli -h valkey-1 cluster info | grep -q cluster_slots_assigned:0; then
          valkey-cli --cluster create $$nodes --cluster-replicas 1 --cluster-yes
        fi
        for n in 1 2 3 4 5 6; do
          until valkey-cli -h valkey-$$n cluster info | grep -q cluster_state:ok; do sleep 0.5; done
        done

  # The nodes know each other by address, so the addresses are fixed.
  valkey-1:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.11"}}
    volumes: ["valkey-1:/data"]
  valkey-2:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.12"}}
    volumes: ["valkey-2:/data"]
  valkey-3:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.13"}}
    volumes: ["valkey-3:/data"]
  valkey-4:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.14"}}
    volumes: ["valkey-4:/data"]
  valkey-5:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.15"}}
    volumes: ["valkey-5:/data"]
  valkey-6:
    <<: *valkey
    networks: {store: {ipv4_address: "${STORE_NET:-172.29.73}.16"}}
    volumes: ["valkey-6:/data"]

networks:
  store:
    internal: true
    ipam:
      config:
        - subnet: ${STORE_NET:-172.29.73}.0/24
          ip_range: ${STORE_NET:-172.29.73}.128/25

volumes:
  valkey-1:
  valkey-2:
  valkey-3:
  valkey-4:
  valkey-5:
  valkey-6:
