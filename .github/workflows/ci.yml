name: CI
on: [push, pull_request]
jobs:
  check:
    runs-on: ubuntu-latest
    # Debian has Chromium and Slurm as plain packages.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
