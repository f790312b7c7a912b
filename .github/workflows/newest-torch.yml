# torch can move its flight recorder or reword its timeouts in any release. This notices within a week.
name: Newest torch

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-torch:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The first is the job's, and the last is `python3`.
          python-version: |
            3.14
            3.11
      - run: sudo .ci/install-packages
      - run: make setup
      - run: sudo --set-home env "PATH=$PATH" TEST_TORCH=newest .venv/bin/pytest -n 2 tests/torch_versions
