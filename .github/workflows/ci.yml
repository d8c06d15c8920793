name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run installs packages, as root on Debian. The tests with real vLLM need 10 GB of memory.
    container:
      image: rust:1.95-bookworm
      options: --init --shm-size 2g
    steps:
      - run: apt-get update -qq && apt-get install -y -qq python3-venv python3-dev
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user, and the container's is root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # .ci/run installs helm and actionlint with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  # The job above has no Docker engine of its own.
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq debootstrap debian-archive-keyring python3-pytest python3-requests
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: sudo env PATH="$PATH" RUSTUP_HOME="$HOME/.rustup" PROFILE=dev tests/containers/run
