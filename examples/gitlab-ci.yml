# Add to .gitlab-ci.yml, in a repository with model.onnx, samples/ and spec.yaml.
# Set the variables ONNXSMITH_SERVER, ONNXSMITH_API_KEY (masked) and ONNXSMITH_SOURCE (what pip
# installs onnxsmith from, such as a wheel's or a git URL).
optimize:
  image: python:3.14
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  before_script:
    - pip install "$ONNXSMITH_SOURCE"
  script:
    # The baseline of a merge request is the latest result of its target branch.
    - |
      target="${CI_MERGE_REQUEST_TARGET_BRANCH_NAME:-}"
      onnxsmith optimize model.onnx --samples samples --spec spec.yaml --out optimized \
        --name "$CI_PROJECT_PATH" \
        --label "branch=${CI_COMMIT_BRANCH:-}" --label "commit=$CI_COMMIT_SHA" \
        --baseline "${target:+branch=$target}"
  artifacts:
    when: always
    paths: [optimized]
    reports:
      junit: optimized/report.xml
