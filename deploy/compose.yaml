# DATA=/srv/bigtx docker compose -f deploy/compose.yaml run --rm job
# DATA holds the job file and its data, and user 1000 must be able to write there.
# No port is published, and only these services are on the network.
x-bigtx: &bigtx
  build: { context: .., dockerfile: deploy/Dockerfile }
  volumes: ["${DATA:?set DATA to the data folder}:/data"]

services:
  scheduler:
    <<: *bigtx
    command: dask scheduler --no-dashboard
  worker:
    <<: *bigtx
    command: dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 4GB --no-dashboard
    depends_on: [scheduler]
    deploy: { replicas: 2 }
  job:
    <<: *bigtx
    command: bigtx job /data/daily-log.toml --scheduler tcp://scheduler:8786
    depends_on: [worker]

networks:
  default: { internal: true }
