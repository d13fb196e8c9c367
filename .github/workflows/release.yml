name: Build, test and release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # Its old C library is what lets the wheels install on older systems.
    container: quay.io/pypa/manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v4
      - run: make wheel PYTHON=python3.11
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint test-wheel }
          - { python: "3.12", targets: test-wheel }
          - { python: "3.14", targets: test-wheel }
          - { python: "3.12", targets: test-vllm-0.31 }
          - { python: "3.12", targets: test-vllm-0.32 }
          - { python: "3.12", targets: test-vllm-0.33 }
          - { python: "3.12", targets: test-vllm-0.34 }
          - { python: "3.12", targets: test-vllm-0.35 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Make room for vLLM
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Test, with the wheels that were built above
        run: make --old-file=wheel ${{ matrix.targets }}

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Check that the tag is the package's version
        run: test -f "dist/vllm_logits-${GITHUB_REF_NAME#v}.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
