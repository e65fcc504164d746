# Merge requests are linted and tested. A schedule runs the matrix: see docs/how-to/set-up-gitlab.md.
include:
  - local: .gitlab/setup.yml

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

stages: [check, plan, matrix]

.for-merge-requests:
  stage: check
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  interruptible: true
  before_script: []

lint:
  extends: .for-merge-requests
  script:
    - ./nox -s lint

tests:
  extends: .for-merge-requests
  script:
    # With CI=true, a test fails if its server is missing. Use .ci/run on a privileged runner to have them all.
    - CI=false ./nox -s tests -- --junitxml=tests.xml
  artifacts:
    when: always
    reports:
      junit: tests.xml

.for-schedules:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

plan:
  extends: .for-schedules
  stage: plan
  script:
    # A schedule's variables select a part of the matrix. Each takes a list, such as a100,h100.
    - |
      options=()
      for name in GPU CPU TORCH BUILD CUDA CUDNN NCCL PRECISION CELL RUNNER SUITE; do
        value=$(printenv "MATRIX_$name" || true)
        if [ -n "$value" ]; then options+=("--$(echo "$name" | tr A-Z a-z)=$value"); fi
      done
    - goldmatrix pipeline "${options[@]}" > matrix-pipeline.yml
  artifacts:
    paths: [matrix-pipeline.yml]

matrix:
  extends: .for-schedules
  stage: matrix
  trigger:
    include:
      - artifact: matrix-pipeline.yml
        job: plan
      - local: .gitlab/setup.yml
    strategy: depend
