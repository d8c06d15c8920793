# A tag such as v0.2.0 makes a draft release with the wheel, the binary, the image and the chart.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  binary:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: tools/dist.sh
      - name: Run it on glibc 2.28, and check that it is the tag's version
        run: |
          mkdir unpacked
          tar -xzf "dist/moriio-proxy-${GITHUB_REF_NAME#v}-linux-x86_64.tar.gz" -C unpacked
          docker run --rm --network none --volume "$PWD/unpacked:/usr/local:ro" almalinux:8 \
            moriio-proxy demo --once
      - run: helm package charts/moriio-proxy --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: binary
          path: dist/

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - shell: bash
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --tag "moriio-proxy:$version" .
          docker run --rm --network none "moriio-proxy:$version" demo --once
          mkdir dist
          docker save "moriio-proxy:$version" | gzip > "dist/moriio-proxy-$version-image.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: dist/

  release:
    needs: [binary, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: |
          sha256sum moriio* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes moriio* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
