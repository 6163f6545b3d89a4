# A cluster on one host with KVM: etcd, two nodes on one repository, and a gateway on 127.0.0.1:8080.
#
#   export AENV_API_KEY=e2b_$(openssl rand -hex 20) AENV_CLUSTER_SECRET=$(openssl rand -hex 32)
#   docker compose --file resources/deploy/compose.yaml up --build
name: aenv

x-cluster: &cluster
  AENV_ETCD: http://etcd:2379
  AENV_CLUSTER_SECRET: ${AENV_CLUSTER_SECRET:?set it to 32 random characters or more}

x-node: &node
  image: aenv
  pull_policy: never
  privileged: true
  cgroup: host
  init: true
  depends_on: [etcd, gateway]
  # Stopping pauses every sandbox, and stores it.
  stop_grace_period: 30m
  healthcheck:
    test: [CMD, curl, --fail, --silent, http://127.0.0.1:8000/health]
    start_period: 10m

x-node-settings: &node-settings
  <<: *cluster
  AENV_REPOSITORY: /repository
  AENV_PEERS: "true"

services:
  etcd:
    build: { context: ../.., target: etcd }
    image: aenv-etcd
    command:
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=10m
    volumes: [etcd:/data]

  gateway:
    build: ../..
    image: aenv
    command: [gateway, --listen, "0.0.0.0:8080"]
    environment:
      <<: *cluster
      AENV_API_KEY: ${AENV_API_KEY:?set it to e2b_ and 40 hexadecimal digits}
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [etcd]

  node-a:
    <<: *node
    environment: { <<: *node-settings, AENV_NODE_ID: a, AENV_ADVERTISE: 172.29.0.11 }
    networks: { default: { ipv4_address: 172.29.0.11 } }
    # ublk's devices appear in the host's /dev.
    volumes: [/dev:/dev, repository:/repository, node-a:/var/lib/aenv]

  node-b:
    <<: *node
    environment: { <<: *node-settings, AENV_NODE_ID: b, AENV_ADVERTISE: 172.29.0.12 }
    networks: { default: { ipv4_address: 172.29.0.12 } }
    volumes: [/dev:/dev, repository:/repository, node-b:/var/lib/aenv]

networks:
  default:
    ipam: { config: [{ subnet: 172.29.0.0/24 }] }

volumes: { etcd: {}, repository: {}, node-a: {}, node-b: {} }
