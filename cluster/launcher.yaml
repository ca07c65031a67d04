# For `ray up`, on AWS. It makes Ray's token and copies it to every node.
# Fill in the image, the AMI, the instance profiles and MLflow's address.
cluster_name: idit-hoi
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, for the bandwidth between GPU nodes
  cache_stopped_nodes: false
auth: {ssh_user: ubuntu}

docker:
  image: registry.example.com/idit-hoi:0.1.0
  container_name: hoi
  run_options:
    - --ulimit nofile=65536:65536
    - --env MLFLOW_TRACKING_URI=http://10.0.0.2:5000
    - --env HF_TOKEN_PATH=/home/hoi/hf_token

# A private registry needs a login on every node. For ECR:
# initialization_commands:
#   - aws ecr get-login-password | docker login --username AWS --password-stdin ACCOUNT.dkr.ecr.us-east-1.amazonaws.com

# Your hub token, as `hf auth login` stores it.
file_mounts:
  ~/hf_token: ~/.cache/huggingface/token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver has the head to itself
    node_config:
      <<: &machine
        ImageId: ami-00000000000000000  # Ubuntu with Docker, NVIDIA's driver and its container toolkit
        IamInstanceProfile: {Name: idit-hoi-worker}  # may pull the image and write to your bucket
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3}}
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: idit-hoi-head}  # may also run instances, with iam:PassRole for the workers' role
  gpu:
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    docker:
      worker_run_options: [--gpus all, --ulimit memlock=-1]  # Ray picks NVIDIA's runtime, but asks it for no GPU
    node_config: {<<: *machine, InstanceType: p5.48xlarge}
  cpu:
    max_workers: 4
    resources: {CPU: 32}
    node_config: {<<: *machine, InstanceType: m6i.8xlarge}

# The image has everything, and Ray's defaults would install more.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
