name: CI
on: [push, pull_request]
jobs:
  check:
    runs-on: ubuntu-latest
    # Debian has Chromium, Slurm, Wine and qemu as plain packages.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none, post-cleanup: none}
      - run: bash .ci/run

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.14"}
          - {os: ubuntu-24.04-arm, python: "3.12"}
          - {os: windows-latest, python: "3.14"}
          - {os: macos-latest, python: "3.13"}
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --editable ".[dev]"
      # These machines' Apple GPU is listed, but is a virtual one.
      - run: python -m pytest -n 2 -k "not apples_gpu"
      - run: python benchmarks/fast_path.py fp32 cifar10 photo128
