name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Lint, types and tests (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/free-runner-disk.sh
      - run: make lint
      - run: make test

  smoke:
    name: Tiny ${{ matrix.kind }} on 2 ranks (${{ matrix.runtime }})
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        include:
          - { kind: rm, runtime: venv }
          - { kind: cm, runtime: venv }
          - { kind: rm, runtime: docker }
    env:
      KIND: ${{ matrix.kind }}
      RUNTIME: ${{ matrix.runtime }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - run: scripts/free-runner-disk.sh
      - if: matrix.runtime == 'docker'
        run: make image
      - run: make "train-$KIND" ARGS="--cpu-ranks 2 --runtime $RUNTIME --out runs/smoke"
      - run: jq --exit-status '.accuracy >= 0.95' runs/smoke/eval.json
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7
        with:
          name: receipt-${{ matrix.kind }}-${{ matrix.runtime }}
          path: |
            runs/smoke/receipt.json
            runs/smoke/train.log
