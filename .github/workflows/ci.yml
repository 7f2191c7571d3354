name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      # Without these, the tests of LaTeX tables and Chinese class names skip.
      - run: sudo apt-get update && sudo apt-get install -y texlive-latex-recommended fonts-wqy-microhei
      - run: .ci/run

  oldest-supported:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install -e ".[dev]" "jax==0.11.*"
      - run: pytest -n 2 --dist=worksteal
