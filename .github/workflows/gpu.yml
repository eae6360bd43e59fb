name: gpu

# Never on pull_request: that would run a stranger's code on a self-hosted machine.
on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  nox:
    # Set the repository variable HAS_GPU_RUNNER, or the job would wait a day for a runner.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s accelerator
