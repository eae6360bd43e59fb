name: cpu

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # pip prefers 2.13.0+cpu from here to PyPI's CUDA build of the same version.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: [lint, unit, integration, demo, wheels, adopt, cuda-stub]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
