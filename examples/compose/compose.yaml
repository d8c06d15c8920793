services:
  moriio-proxy:
    build: ../..
    image: ${MORIIO_IMAGE:-moriio-proxy}
    # Behind Docker's NAT, every ping would seem to come from the gateway.
    network_mode: host
    environment:
      MORIIO_PROXY_ALLOW_INSTANCE: ${ENGINE_NETWORK:?set it to the engines' network, such as 10.0.0.0/24}
    restart: unless-stopped
    # Longer than shutdown_timeout_secs.
    stop_grace_period: 130s
    read_only: true
    # Drains and failed pairs outlast the container here.
    volumes: ["state:/var/lib/moriio-proxy"]
    cap_drop: [ALL]
volumes:
  state:
