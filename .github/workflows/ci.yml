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
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-cluster, test-compat]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # All are on PATH for the tests; the last is `python3`.
          python-version: |
            3.8
            3.10
            3.12
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo .ci/install-packages
      - run: make setup
      # As root, since the tests make namespaces and device nodes, and would otherwise skip.
      - run: sudo --set-home env "PATH=$PATH" make ${{ matrix.target }}

  bundle:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make bundle
      - run: dist/gpudoctor --version
      - uses: actions/upload-artifact@v4
        with:
          name: gpudoctor
          path: dist/gpudoctor
