# A standing cluster for KubeRay 1.7: a head without GPUs, and from 0 to 4 workers with one A10G each.
# Replace each FILL_IN_…: the image of infra/Dockerfile, and a service account that reaches your bucket.
# The GPU nodes need NVIDIA's driver 580 or later, and a disk of 300 GiB or more. With less, as with the 20 GiB that an
# EKS node group has unless its diskSize is set, the workers stay pending.
#   kubectl apply -f infra/kubernetes/raycluster.yaml
#   kubectl port-forward service/orchestrator-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret orchestrator -o jsonpath='{.data.auth_token}' | base64 -d)
#   orchestrator submit job.yaml output.path=s3://… resources.accelerator=A10G --address http://127.0.0.1:8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orchestrator
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token} # KubeRay makes the token, and keeps it in a Secret
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # keeps training off the head
      num-gpus: "0"
      dashboard-host: 127.0.0.1 # a port-forward reaches it, and other pods do not
    template:
      spec:
        serviceAccountName: FILL_IN_SERVICE_ACCOUNT
        containers:
          - name: head
            image: FILL_IN_IMAGE
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {cpu: "2", memory: 12Gi}
  workerGroupSpecs:
    - groupName: a10g
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        resources: '"{\"accelerator_type:A10G\": 1}"' # the autoscaler must know it before any worker is up
      template:
        spec:
          serviceAccountName: FILL_IN_SERVICE_ACCOUNT
          nodeSelector: {node.kubernetes.io/instance-type: g5.4xlarge}
          terminationGracePeriodSeconds: 120 # on SIGTERM Ray drains the pod, and a run saves a checkpoint
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: FILL_IN_IMAGE
              env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}]
              resources:
                # An 11B model takes 45 GB of disk, and a checkpoint of it 132 GB on its way to the bucket.
                requests: {cpu: "14", memory: 54Gi, nvidia.com/gpu: 1, ephemeral-storage: 250Gi}
                limits: {cpu: "14", memory: 54Gi, nvidia.com/gpu: 1}
