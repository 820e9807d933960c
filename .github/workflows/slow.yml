name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: slow

jobs:
  slow:
    name: Slow tests (${{ matrix.part }})
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - { part: faults, tests: tests/end_to_end/test_fault_campaign.py }
          - { part: containers, tests: tests/end_to_end/test_docker.py }
          - { part: apptainer, tests: tests/end_to_end/test_apptainer.py tests/harness/runtimes/test_apptainer.py }
          - { part: transformers-5, tests: -m slow }
          - part: the rest
            tests: --ignore tests/end_to_end/test_fault_campaign.py --ignore tests/end_to_end/test_docker.py
    env:
      TESTS: ${{ matrix.tests }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - id: newer
        uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
          update-environment: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - run: scripts/free-runner-disk.sh
      - if: matrix.part == 'containers' || matrix.part == 'apptainer'
        run: docker pull "$(cat pins/base-image)"
      - if: matrix.part == 'apptainer'
        run: scripts/install-runner-apptainer.sh
      - if: matrix.part == 'transformers-5'
        run: make test-5 ARGS="$TESTS"
      - if: matrix.part != 'transformers-5'
        run: make test-slow ARGS="$TESTS"
        env:
          PYTHON312: ${{ steps.newer.outputs.python-path }}
