# Pushing a tag such as v0.2.0 tests on four systems, builds their wheels, and attaches them to a release.
# Started by hand, it stops before the release. It has passed actionlint, and has never run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: ubuntu-22.04  # the wheels need a glibc as new as the builder's
          - system: ubuntu-24.04-arm
          - system: macos-14
          - system: windows-2022
    runs-on: ${{ matrix.system }}
    timeout-minutes: 180
    env:
      PYTHON: python
      EDGE_SMCSD_BACKEND: cpu  # a runner has no real GPU to test on
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Choose a GCC that knows every ARM variant
        if: matrix.system == 'ubuntu-24.04-arm'
        run: printf 'CC=gcc-14\nCXX=g++-14\n' >> "$GITHUB_ENV"
      - name: Allow long paths, and get Vulkan's SDK
        if: runner.os == 'Windows'
        shell: pwsh
        run: |
          reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f
          choco install --no-progress vulkan-sdk
          "VULKAN_SDK=$([Environment]::GetEnvironmentVariable('VULKAN_SDK', 'Machine'))" >> $env:GITHUB_ENV
      # Each system's own shell runs these. PowerShell takes scripts/test.cmd for scripts/test.
      - name: Test
        run: scripts/test -q -n 2 --dist loadfile
      - name: Build the wheels
        run: scripts/build-wheels dist
      - name: Install them afresh, and check them
        env:
          EDGE_SMCSD_WHEELS: dist
          EDGE_SMCSD_VENV: build/from-wheels
        run: scripts/run doctor
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*.whl
