name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        scenario: [pmnist100, split-mnist, cognitive20, omniglot50]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install .
      - run: >
          clbench verify --tier nightly --scenario ${{ matrix.scenario }} --strict
          --markdown verify.md --junit verify.xml
      - run: cat verify.md >> "$GITHUB_STEP_SUMMARY"
        if: always()
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly-${{ matrix.scenario }}
          path: verify.*
