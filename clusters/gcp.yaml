# A head without GPUs, and from 0 to 8 spot machines with one L4 and 64 GiB of RAM each. Replace each FILL_IN_….
#
# Ray makes no firewall rules, and a project's `default` network opens SSH to everyone. So the nodes use a network of
# their own, and the workers an account that reaches only your bucket. Make both once, in your project:
#   gcloud services enable compute.googleapis.com iam.googleapis.com cloudresourcemanager.googleapis.com
#   gcloud compute networks create orchestrator --subnet-mode auto
#   gcloud compute firewall-rules create orchestrator-ssh --network orchestrator \
#     --allow tcp:22 --source-ranges FILL_IN_YOUR_CIDR
#   gcloud compute firewall-rules create orchestrator-nodes --network orchestrator \
#     --allow all --source-ranges 10.128.0.0/9
#   gcloud iam service-accounts create orchestrator-worker
#   gcloud storage buckets add-iam-policy-binding gs://FILL_IN_BUCKET --role roles/storage.objectAdmin \
#     --member serviceAccount:orchestrator-worker@FILL_IN_PROJECT_ID.iam.gserviceaccount.com
# By default a bucket keeps what is deleted for 7 days, and would bill up to 672 pruned checkpoints. Turn that off:
#   gcloud storage buckets update gs://FILL_IN_BUCKET --clear-soft-delete
# Then: gcloud auth application-default login, and pip install -r clusters/setup/gcp.txt.
# Ray makes the head's account itself, with compute.admin and storage.objectAdmin over the whole project.
cluster_name: orchestrator-gcp
max_workers: 8
upscaling_speed: 8 # a job needs all its machines at once
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: FILL_IN_PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false # stopped machines would go on costing their disks
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps training off the head
    node_config:
      machineType: n2-standard-4
      networkInterfaces: &network
        - network: global/networks/orchestrator
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 200
            sourceImage: &image projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  l4:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-16 # comes with its GPU
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE # machines with GPUs cannot migrate
      serviceAccounts: # Ray gives one only to the head
        - email: orchestrator-worker@FILL_IN_PROJECT_ID.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      networkInterfaces: *network
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            # An 11B model takes 45 GB, and a checkpoint of it 132 GB on its way to the bucket.
            diskSizeGb: 500
            diskType: zones/us-central1-a/diskTypes/pd-balanced # in the provider's zone; G2 takes no standard disks
            sourceImage: *image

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
  - pip install --quiet -c ~/finetune-orchestrator/constraints.txt -r ~/finetune-orchestrator/clusters/setup/gcp.txt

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
    setsid --fork nohup python -m orchestrator.cluster.ray.spot gcp --address=$RAY_HEAD_IP:6379
    >~/spot.log 2>&1 </dev/null
