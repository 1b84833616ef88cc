# Scrapes the cluster of compose.yaml from its host. Paths start at this file's folder.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job is one cluster. The alerts and the dashboard expect its name to start with raftstore.
  - job_name: raftstore
    authorization:
      credentials_file: ../secrets/token
    static_configs:
      - targets: ["127.0.0.1:17010", "127.0.0.1:17011", "127.0.0.1:17012"]
