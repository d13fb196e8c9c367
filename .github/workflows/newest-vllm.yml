name: Try the newest vLLM

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for vLLM
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make diff-vllm-newest
      - run: make test-vllm-newest
      - name: Name the seams that are missing
        if: failure()
        run: .venv/vllm-newest/bin/vllm-logits doctor
