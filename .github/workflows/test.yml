name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v8.2.0
      - uses: actions/setup-node@v6
        with:
          node-version: 26 # for Pi. The runner comes with Chrome
      - run: .ci/run

  # Apple's own compiler builds every kernel here. The GPU is virtual, so its timings mean nothing.
  metal:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26] # Metal 3.2 and Metal 4
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v8.2.0
      - name: Check each kernel
        run: scripts/serve doctor --model clover && scripts/serve doctor --model qwen3.5-4b
      - name: Require Metal, so that its tests cannot pass by skipping
        run: .venv-serve/bin/python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - name: Test
        if: ${{ !cancelled() }}
        run: scripts/test --numprocesses 2 # the runner has 7 GB
      - name: Serve real weights, against mlx-lm, causal decoding and eval
        if: ${{ !cancelled() }}
        run: .venv-dev/bin/python -m benchmarks.check_model qwen3.5-0.8b --kernels metal
      - name: The same in float32, where the tokens must match
        if: ${{ !cancelled() }}
        run: .venv-dev/bin/python -m benchmarks.check_model qwen3.5-0.8b --kernels metal --dtype float32 --only perplexity
