# An autoscaling cluster on AWS, for `ray up ray-config.yaml`. Fill in each REPLACE first; docs/cluster.md
# says what they need.
cluster_name: edcap-dist
auth_mode: token
max_workers: 16
upscaling_speed: 1.0
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  # The nodes are reached from inside their network only.
  use_internal_ips: true
  # A stopped node's disk costs money, and holds nothing that a scan needs.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE/edcap-dist:0.1.0  # built from cluster/Dockerfile
  container_name: edcap-dist
  run_options:
    - --ulimit nofile=65536:65536
    # The bucket's region. Without it, requests are signed for us-east-1.
    - --env AWS_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    # Its cores are the driver's. It is never a spot node, since the job ends with it.
    resources: {CPU: 0}
    node_config:
      <<: &node
        ImageId: ami-REPLACE  # Ubuntu with Docker and NVIDIA's driver and container toolkit
        SubnetIds: [subnet-REPLACE]
        # Without a group of your own, Ray makes one that opens SSH to the world.
        SecurityGroupIds: [sg-REPLACE]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}}
      InstanceType: m7i.2xlarge
      # Without a profile of your own, Ray makes one with full access to EC2 and S3.
      IamInstanceProfile: {Name: REPLACE-edcap-dist-head}

  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: &worker
        <<: *node
        IamInstanceProfile: {Name: REPLACE-edcap-dist-worker}
        # A lost node costs only the shards that it was running. Remove this line for on-demand nodes.
        InstanceMarketOptions: {MarketType: spot}
      InstanceType: g6e.4xlarge

  # For models that cannot use a GPU.
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 32}
    node_config:
      <<: *worker
      InstanceType: c7i.8xlarge

# The image has everything. Ray's defaults here would install a nightly build of Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # `ray dashboard ray-config.yaml` forwards the dashboard's port over SSH.
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
