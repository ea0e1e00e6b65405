# For a cluster that has only Ray: each node installs this checkout, with CuPy and the S3 client, once.
#
#   ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/convert_zoo.py ZOO -o OUT
working_dir: .
pip:
  - batchconv[cuda12,s3] @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800
