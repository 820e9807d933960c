# docker compose up                     trains `tiny` on the CPU, into ./runs
# GPU_IDS=GPU-…,GPU-… docker compose run --rm gpu train rm --recipe llava-1.5-7b
#                                       trains on those GPUs, if they are idle; `scorewright gpus --json` has the UUIDs
x-base-image: &base-image ${SCOREWRIGHT_BASE_IMAGE:-nvidia/cuda:12.8.1-base-ubuntu24.04@sha256:133c78a0575303be34164d0b90137a042172bdf60696af01a3c424ab402d86e2}

x-environment: &environment
  HOME: /tmp
  USER: scorewright
  SCOREWRIGHT_CACHE: /project/.cache/scorewright # /tmp is in memory
  SCOREWRIGHT_COMPOSE_BASE: *base-image

x-service: &service
  build:
    context: .
    network: host
    args:
      BASE_IMAGE: *base-image
  pull_policy: build
  entrypoint: [python, -m, harness.compose]
  command: [train, rm]
  working_dir: /project
  init: true
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  cap_add: [SETGID, SETUID] # to become the project's owner, which gives both up
  security_opt: [no-new-privileges]
  stop_grace_period: 30m # a stop saves a checkpoint first

services:
  train:
    <<: *service
    environment: *environment
    network_mode: none
    shm_size: 1gb
    volumes: [".:/project"]

  gpu:
    <<: *service
    profiles: [gpu]
    environment:
      <<: *environment
      GPU_IDS: ${GPU_IDS:-none}
      HF_HOME: /project/.cache/huggingface # this service has a network, to fetch the model and the data
      SCOREWRIGHT_LOCK_DIR: /locks
    shm_size: 8gb
    volumes:
      - .:/project
      - ${SCOREWRIGHT_LOCK_DIR:-/tmp/scorewright-gpu-locks}:/locks
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_IDS:-none}"] # never empty, which could mean every GPU
              capabilities: [gpu]
