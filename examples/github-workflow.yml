# Copy to .github/workflows/model.yml, in a repository with model.onnx, samples/ and spec.yaml.
# Set the variables ONNXSMITH_SERVER and ONNXSMITH_SOURCE (what pip installs onnxsmith from, such
# as a wheel's or a git URL), and the secret ONNXSMITH_API_KEY.
name: model

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  pull-requests: write

jobs:
  optimize:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - name: Install onnxsmith
        env:
          SOURCE: ${{ vars.ONNXSMITH_SOURCE }}
        run: pip install "$SOURCE"

      # The baseline of a pull request is the latest result of its target branch.
      - name: Optimize
        env:
          ONNXSMITH_SERVER: ${{ vars.ONNXSMITH_SERVER }}
          ONNXSMITH_API_KEY: ${{ secrets.ONNXSMITH_API_KEY }}
        run: |
          onnxsmith optimize model.onnx --samples samples --spec spec.yaml --out optimized \
            --name "$GITHUB_REPOSITORY" \
            --label "branch=$GITHUB_REF_NAME" --label "commit=$GITHUB_SHA" \
            --baseline "${GITHUB_BASE_REF:+branch=$GITHUB_BASE_REF}"

      - name: Show the report
        if: ${{ !cancelled() && hashFiles('optimized/report.md') }}
        run: cat optimized/report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Comment on the pull request
        if: ${{ !cancelled() && hashFiles('optimized/report.md') && github.event.number }}
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST_NUMBER: ${{ github.event.number }}
        run: gh pr comment "$PULL_REQUEST_NUMBER" --body-file optimized/report.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: optimized
          path: optimized
