# Written by `fedsim compose --clients 3`. Put your own changes in docker-compose.override.yml.
#
#   docker compose up                                       the demo
#   FEDSIM_CONFIG=configs/dp_sgd.yaml docker compose up     one experiment

x-party: &party
  image: fedsim
  pull_policy: never
  init: true
  depends_on: [runner]
  networks: [federation]
  cap_drop: [ALL]

services:
  # The experimenter: deals out the data, submits each run, and scores it.
  runner:
    build: .
    image: fedsim
    pull_policy: build
    init: true
    user: root  # only until it has become the owner of this folder, for the sake of ./runs
    command: [runner]
    environment:
      FEDSIM_CONFIG: ${FEDSIM_CONFIG:-}
      FEDSIM_OPTIONS: ${FEDSIM_OPTIONS:-}
      HF_TOKEN: ${HF_TOKEN:-}
    networks: [default, federation]
    volumes:
      - .:/project:ro
      - ./runs:/project/runs
      - models:/models
      - server:/parties/server
      - client-0:/parties/client-0
      - client-1:/parties/client-1
      - client-2:/parties/client-2

  # Flower's SuperLink, with the eavesdropping ServerApp.
  server:
    <<: *party
    command: [server]
    volumes: ["server:/parties/server"]

  client-0:
    <<: *party
    command: [client-0]
    volumes: ["client-0:/parties/client-0"]

  client-1:
    <<: *party
    command: [client-1]
    volumes: ["client-1:/parties/client-1"]

  client-2:
    <<: *party
    command: [client-2]
    volumes: ["client-2:/parties/client-2"]

networks:
  federation:
    internal: true

volumes:
  models:
  server:
  client-0:
  client-1:
  client-2:
