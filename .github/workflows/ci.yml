name: CI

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

defaults:
  run:
    shell: bash

jobs:
  # Linters, every test, the emulated CPUs and the wheels.
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  # Builds from source on real hardware.
  native:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, ubuntu-24.04-arm, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Compile the shaders with xcrun metal
        if: runner.os == 'macOS'
        run: go test -v ./shaders
      # A tool that only Debian has may be missing here, and CI=true would make that skip a failure.
      - run: env -u CI python build.py test --slow

  # Runs the cross-linked wheels on real hardware, and on the oldest and newest torch.
  wheel:
    needs: full
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.10", torch: torch==2.10.0 }
          - { runner: ubuntu-24.04, python: "3.14", torch: torch }
          - { runner: ubuntu-24.04-arm, python: "3.12", torch: torch }
          - { runner: macos-15, python: "3.12", torch: torch }
          - { runner: windows-2025, python: "3.12", torch: torch }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: .ci/try-wheel '${{ matrix.torch }}'

  # conda-forge's torch runs on LLVM's OpenMP, and PyPI's on GNU's.
  conda-forge:
    needs: full
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: goptim
          create-args: --channel conda-forge python=3.13 pytorch-cpu pip numpy scipy
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: .ci/try-wheel
        shell: bash -el {0}
