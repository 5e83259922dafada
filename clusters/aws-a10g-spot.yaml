# A head without GPUs, and from 0 to 16 spot machines with one A10G and 64 GiB of RAM each.
# Replace each FILL_IN_… with an output of infra/aws: see docs/aws.md.
cluster_name: orchestrator-a10g-spot # the head's role covers only names that begin with orchestrator-
max_workers: 16
upscaling_speed: 16 # a job needs all its machines at once
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2 # the same as in infra/aws
  availability_zone: us-west-2a # one zone: traffic between zones is billed, and ZeRO sends the model at every step
  cache_stopped_nodes: false # stopped machines would go on costing their disks
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps training off the head
    node_config: &head
      InstanceType: m6i.xlarge
      ImageId: FILL_IN_IMAGE_ID
      SecurityGroupIds: [FILL_IN_SECURITY_GROUP_ID] # without one, Ray makes a group that opens SSH to everyone
      IamInstanceProfile: {Name: orchestrator-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  a10g:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      <<: *head
      InstanceType: g5.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: orchestrator-worker}
      # An 11B model takes 45 GB, and a checkpoint of it 132 GB on its way to the bucket.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}

# Only what the install needs, so that no data or secrets travel. Run `ray up` in the root of the checkout.
# Its warning about mounts of single files concerns only Docker.
file_mounts:
  ~/finetune-orchestrator/orchestrator: orchestrator
  ~/finetune-orchestrator/clusters/setup: clusters/setup
  ~/finetune-orchestrator/pyproject.toml: pyproject.toml
  ~/finetune-orchestrator/constraints.txt: constraints.txt
  ~/finetune-orchestrator/README.md: README.md
rsync_exclude: [__pycache__]
setup_commands:
  - bash ~/finetune-orchestrator/clusters/setup/ubuntu.sh
  - bash ~/finetune-orchestrator/clusters/setup/install.sh
head_setup_commands:
  - pip install --quiet -c ~/finetune-orchestrator/constraints.txt -r ~/finetune-orchestrator/clusters/setup/aws.txt

auth_mode: token # `ray up` makes ~/.ray/auth_token if you have none, and copies it to the nodes
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  - >- # passes the cloud's warning on to Ray, so that a run saves before the machine goes
    setsid --fork nohup python -m orchestrator.cluster.ray.spot aws --address=$RAY_HEAD_IP:6379
    >~/spot.log 2>&1 </dev/null
