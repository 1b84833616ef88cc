# Three nodes on one host, with mutual TLS between them and a token for clients.
# docs/operating/deploy.md makes the image and the two files in secrets/.

x-node: &node
  image: ${RAFTSTORE_IMAGE:-raftstore}
  environment:
    MASTER_PEERS: 1:node1:17010,2:node2:17010,3:node3:17010
    MASTER_SECRET_FILE: /run/secrets/secret
    MASTER_TOKEN_FILE: /run/secrets/token
  secrets: [secret, token]
  # Docker answers for running nodes. This keeps it from asking outside for a stopped one.
  dns: 127.0.0.1
  healthcheck:
    # It asks this node alone. `cluster status` would fail on every node while one is down.
    test: [CMD, master, volume, list]
    interval: 10s
    timeout: 10s
  restart: unless-stopped
  stop_grace_period: 15s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

services:
  node1:
    <<: *node
    hostname: node1
    command: serve --id 1
    ports: ["${RAFTSTORE_HOST:-127.0.0.1}:17010:17010"]
    volumes: ["raftstore1:/data"]
  node2:
    <<: *node
    hostname: node2
    command: serve --id 2
    ports: ["${RAFTSTORE_HOST:-127.0.0.1}:17011:17010"]
    volumes: ["raftstore2:/data"]
  node3:
    <<: *node
    hostname: node3
    command: serve --id 3
    ports: ["${RAFTSTORE_HOST:-127.0.0.1}:17012:17010"]
    volumes: ["raftstore3:/data"]

volumes:
  raftstore1:
  raftstore2:
  raftstore3:

secrets:
  secret:
    file: secrets/secret
  token:
    file: secrets/token
