name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        session: [tests, package]
        include:
          - { os: ubuntu-latest, session: lint }
          - { os: ubuntu-latest, session: docs }
          - { os: ubuntu-latest, session: compat }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.14
            3.12
      - run: python -m pip install nox
      - run: nox --error-on-missing-interpreters -s ${{ matrix.session }}
