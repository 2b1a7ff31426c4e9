name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      CLBENCH_DATA: ${{ github.workspace }}/../data
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install tox
      - run: tox --notest
      # This downloads MNIST, which the tests then use.
      - run: >
          .tox/check/bin/clbench verify --tier ci --drift results/reference --strict
          --junit verify.xml --markdown verify.md
      - run: tox
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verify
          path: verify.*

  # Without CLBENCH_DATA, the tests that need a data set are skipped.
  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install tox
      - run: tox --notest
      - run: .tox/check/bin/pytest -n 2 --dist worksteal
