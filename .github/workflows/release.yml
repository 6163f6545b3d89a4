# A tag like v0.1.0 becomes a release: the packages, the client commands for other machines, and install.sh.
name: release
on:
  push:
    tags: ["v*"]

jobs:
  node:
    runs-on: ubuntu-latest
    # The oldest C library that the packages are to run on.
    container:
      image: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: make dist
        env:
          AENV_COMMIT: ${{ github.sha }}
      - run: test "aenv ${GITHUB_REF_NAME#v}" = "$(target/release/aenv --version)"
      - uses: actions/upload-artifact@v4
        with:
          name: node
          path: target/dist

  client:
    strategy:
      matrix:
        include:
          - { runner: macos-latest, name: aarch64-macos }
          - { runner: ubuntu-22.04-arm, name: aarch64-linux }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: cargo +1.95 install --locked --path orchestrator/cli --bin aenv --no-track --root aenv
      - run: tar -czf "aenv-${{ matrix.name }}.tar.gz" aenv
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: aenv-*.tar.gz

  publish:
    needs: [node, client]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: |
          url="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
          sed -i "/^release=/s|:-|:-$url|" install.sh
          sha256sum aenv-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
