name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: make test lint test-extras test-install

  real:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: temporalio/setup-temporal@v0
      - uses: actions/cache@v6
        with:
          path: ~/.cache/doorkeep
          key: embedded-model-${{ hashFiles('src/doorkeep/models/local/**') }}
      - name: Install the system packages, and allow user namespaces
        run: |
          sudo apt-get update
          sudo apt-get install --yes bubblewrap keyutils postgresql pgbouncer
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-servers test-browser test-cluster
      - run: make soak SOAK_ROUNDS=10
      - run: make test-model run
