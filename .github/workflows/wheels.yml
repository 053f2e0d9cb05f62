# Builds a wheel for each platform and tests it as installed. This workflow passes actionlint, but has never been run:
# wheels have been built and tested only on x86-64 Linux.
name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10" # The oldest. The wheel uses the stable ABI, so it serves every later one.
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: auto
      - name: Install the wheel
        run: |
          python -m pip install 'pip>=25.1'
          python -m pip install dist/*.whl --group tests
      - name: Run the main job
        run: |
          loadmaster train llama-3.1-70b --cluster 64xH100 --seq-len 8192 --global-batch 128
          loadmaster detect
      - name: Test the wheel
        if: runner.os != 'Windows'
        run: python -m pytest -q -rs --ignore tests/heavy
      # The other tests need a POSIX shell, links or sparse files.
      - name: Test the wheel on Windows
        if: runner.os == 'Windows'
        env:
          PYTHONUTF8: "1"
        run: >-
          python -m pytest -q -rs tests/test_surface.py tests/test_plans.py tests/test_guest.py
          tests/test_units.py tests/batches tests/serving tests/hardware/machine/test_this_machine.py
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - name: Install from the sdist, and test it on the newest Python
        run: |
          python -m pip install 'pip>=25.1'
          python -m pip install dist/*.tar.gz --group tests
          python -m pytest -q -rs --ignore tests/heavy
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist
