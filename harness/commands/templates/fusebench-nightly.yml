# Measures the default branch, keeps the history on a branch, and fails on a regression.
# To accept one: fusebench accept COMMIT --reason TEXT --store git:fusebench-history
name: fusebench nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: write # to push to the history branch

env:
  # What pip installs: a wheel, or git+https://HOST/OWNER/fusebench@COMMIT. Write it between the
  # single quotes, since pull requests from forks get no repository variables.
  # fusebench is not on PyPI: do not install it by name.
  FUSEBENCH_SOURCE: @source@
  CONFIG: @config@
  STORE: git:fusebench-history
  # Reference models are kept in the Actions cache, which pull requests from forks can read. So a
  # public repository saves them there only if the variable FUSEBENCH_PUBLIC_MODELS is true. For
  # private models, use a bucket, such as s3://BUCKET/references, and delete the cache steps.
  REFERENCES: .fusebench/references

jobs:
  measure:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: @shards@ # each shard also has a cache/restore step in the check job
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # earlier commits are built and timed too
          lfs: true
          submodules: recursive
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Install # add what your build commands need
        run: python -m pip install "${FUSEBENCH_SOURCE:?Set it in this workflow to a git URL or wheel of fusebench}"
      - uses: actions/cache/restore@v6
        id: references
        with:
          path: ${{ env.REFERENCES }}
          key: fusebench-references-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: fusebench-references-${{ matrix.shard }}-
      - name: Measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: >-
          fusebench run -c "$CONFIG" --store "$STORE" --shard "$SHARD"
          --reference-store "$REFERENCES"
      - uses: actions/cache/save@v6
        if: ${{ !cancelled() && (github.event.repository.private || vars.FUSEBENCH_PUBLIC_MODELS == 'true') }}
        with:
          path: ${{ env.REFERENCES }}
          key: ${{ steps.references.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v7 # a run that could not be pushed, for `fusebench import`
        if: ${{ failure() }}
        with:
          name: fusebench-unsent-${{ matrix.shard }}
          path: "**/.fusebench/unsent"
          include-hidden-files: true
          if-no-files-found: ignore

  check:
    needs: measure
    if: ${{ !cancelled() }} # a shard that failed is a finding
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # earlier commits are built and timed too
          lfs: true
          submodules: recursive
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Install # add what your build commands need
        run: python -m pip install "${FUSEBENCH_SOURCE:?Set it in this workflow to a git URL or wheel of fusebench}"
      # RESTORE STEPS
      - name: Check
        run: >-
          fusebench check -c "$CONFIG" --store "$STORE" --require-head
          --reference-store "$REFERENCES"
          --report reports/index.html --export reports/summary.md
      - name: Summarise
        if: ${{ !cancelled() }}
        run: if [ -f reports/summary.md ]; then cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: fusebench-report
          path: reports/index.html

  # Pages can be public, so this runs only if you set the variable FUSEBENCH_PAGES to true.
  pages:
    needs: check
    if: ${{ !cancelled() && vars.FUSEBENCH_PAGES == 'true' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: fusebench-report
          path: site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - uses: actions/deploy-pages@v5
