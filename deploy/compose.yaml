# docker compose -f deploy/compose.yaml up cuda    (or: up cpu)
name: nybble

x-environment: &environment
  NYBBLE_SERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  # With no value, a variable is passed on from the shell if it is set there.
  NYBBLE_API_KEYS:
  HF_TOKEN:

x-server: &server
  # Docker's published ports bypass the host's firewall. Set NYBBLE_API_KEYS before you widen this.
  ports: ["${PUBLISH:-127.0.0.1:23333}:23333"]
  volumes: ["data:/data"]
  read_only: true
  tmpfs: [/tmp]
  shm_size: 1gb # for NCCL, with --tp
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  stop_grace_period: 35s # the server drains for 25
  restart: unless-stopped

services:
  cuda:
    <<: *server
    profiles: [cuda]
    image: nybble:${VARIANT:-cuda12}
    pull_policy: build
    build:
      context: ..
      args:
        VARIANT: ${VARIANT:-cuda12}
        EXTRAS: ${EXTRAS:-}
        COMPILE: ${COMPILE:-}
    environment:
      <<: *environment
      NYBBLE_SERVE_DEVICE: cuda # so that a missing GPU is an error, and not a slow server
      NYBBLE_SERVE_TP: ${GPUS:-1}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    image: nybble:cpu
    pull_policy: build
    build:
      context: ..
      args:
        VARIANT: cpu
    environment:
      <<: *environment
      NYBBLE_SERVE_DEVICE: cpu

volumes:
  data:
