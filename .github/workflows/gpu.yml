name: GPU

# Only by hand: a self-hosted runner must never run a stranger's pull request.
on:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  gpu:
    name: GPU tests, the report and a tiny run
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: make test-gpu
      - if: ${{ !cancelled() }}
        run: make gpu-report
      - run: make train-rm GPUS=1 ARGS="--wait --out runs/gpu"
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7
        with:
          name: receipt-gpu
          path: |
            runs/gpu/receipt.json
            runs/gpu/train.log
            gpu-report/
