# An autoscaling cluster on AWS for `batchconv run`. From the root of a checkout:
#
#   ray up ray_cluster.yaml
#   ray dashboard ray_cluster.yaml    # keeps running, and forwards the job server to this machine
#   ray job submit --working-dir . -- python jobs/convert_zoo.py s3://BUCKET/zoo -o s3://BUCKET/tflite
#
# Set the region, and give the instance profile access to your bucket. An idle cluster has only its head node.
cluster_name: batchconv
max_workers: 18
upscaling_speed: 2.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: batchconv
  image: rayproject/ray:2.61.0-py314-gpu
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # reserved for the driver, so that conversions cannot starve it
    node_config:
      InstanceType: m7i.xlarge
      BlockDeviceMappings: &disk # workers keep a copy of the model that they are converting
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256, VolumeType: gp3}
  # A task's memory request is capped at this value, so that it always fits a node.
  cpu_worker:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, memory: 42949672960}
    node_config:
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: {MarketType: spot} # the tasks of a lost node are retried
      IamInstanceProfile: &profile {Name: ray-autoscaler-v1}
      BlockDeviceMappings: *disk
  # Started only for `device: cuda`, and for models whose calibration or folding is faster on a GPU.
  gpu_worker:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1, memory: 21474836480}
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

file_mounts:
  ~/batchconv: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install "$HOME/batchconv[cuda12,s3]"

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
