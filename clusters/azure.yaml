# A head without GPUs, and from 0 to 4 spot machines with one A100-80GB each. Replace each FILL_IN_….
# First: az login, and pip install -r clusters/setup/azure.txt.
#
# Ray's network security group opens SSH, and nothing else, to everyone, and has no setting for that. So each node's
# first command narrows it with the node's own firewall. To close the time before that command too, run this after
# every `ray up`, which may restore Ray's rule:
#   az network nsg rule update --resource-group orchestrator --nsg-name ray-orchestrator-azure-main-nsg \
#     --name SSH --source-address-prefixes FILL_IN_YOUR_CIDR
# Ray gives all nodes one identity, a Contributor of the resource group. It reaches no S3 or GCS bucket: pass a
# bucket's keys with the job's resources.env, or mount a shared folder on all nodes.
cluster_name: orchestrator-azure
max_workers: 4
upscaling_speed: 4 # a job needs all its machines at once
idle_timeout_minutes: 10

provider:
  type: azure
  location: westus2
  resource_group: orchestrator
  unique_id: main # fixes the name of the security group
  subnet_mask: 10.221.0.0/16
  availability_zone: none # otherwise Ray spreads the machines over zones
  cache_stopped_nodes: false # stopped machines would go on costing their disks
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps training off the head
    node_config:
      azure_arm_parameters: &head
        vmSize: Standard_D4s_v5
        imagePublisher: microsoft-dsvm
        imageOffer: ubuntu-hpc
        imageSku: "2404"
        imageVersion: latest
        osDiskSize: 200
  a100:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 24, GPU: 1, "accelerator_type:A100": 1}
    node_config:
      azure_arm_parameters:
        <<: *head
        vmSize: Standard_NC24ads_A100_v4
        priority: Spot
        osDiskSize: 512 # an 11B model takes 45 GB, and a checkpoint of it 132 GB on its way to the bucket

initialization_commands:
  - sudo ufw allow from FILL_IN_YOUR_CIDR to any port 22 proto tcp
  - sudo ufw allow from 10.221.0.0/16
  - sudo ufw default deny incoming
  - sudo ufw --force enable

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
  - pip install --quiet -c ~/finetune-orchestrator/constraints.txt -r ~/finetune-orchestrator/clusters/setup/azure.txt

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
    setsid --fork nohup python -m orchestrator.cluster.ray.spot azure --address=$RAY_HEAD_IP:6379
    >~/spot.log 2>&1 </dev/null
