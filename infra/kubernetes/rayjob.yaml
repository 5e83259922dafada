# One job for KubeRay 1.7, on a cluster that is made for it and removed after it. Its data must be on the hub or in a
# bucket. Replace each FILL_IN_…: the image of infra/Dockerfile, your bucket, and a service account that reaches it.
# The GPU nodes need NVIDIA's driver 580 or later, and a disk of 300 GiB or more. With less, as with the 20 GiB that an
# EKS node group has unless its diskSize is set, the workers stay pending.
#   kubectl create configmap orchestrator-job --from-file=job.yaml=jobs/llama2-7b-sentiment-t4.yaml
#   kubectl create secret generic orchestrator-env --from-literal=HF_TOKEN="$HF_TOKEN"   # for a gated model
#   kubectl apply -f infra/kubernetes/rayjob.yaml
#   kubectl logs --follow job/orchestrator-job
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator-job
spec:
  entrypoint: >-
    orchestrator run /home/ray/job/job.yaml output.path=s3://FILL_IN_BUCKET/runs/first resources.accelerator=A10G
  backoffLimit: 1 # after a lost head, a new cluster resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay makes the token, and keeps it in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # keeps training off the head
        num-gpus: "0"
        dashboard-host: 0.0.0.0 # KubeRay submits and watches the job from other pods, with the token
      template:
        spec:
          serviceAccountName: FILL_IN_SERVICE_ACCOUNT
          containers:
            - name: head
              image: FILL_IN_IMAGE
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {cpu: "2", memory: 12Gi}
              envFrom: &secrets [{secretRef: {name: orchestrator-env, optional: true}}]
              volumeMounts: [{name: job, mountPath: /home/ray/job}]
          volumes: [{name: job, configMap: {name: orchestrator-job}}]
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
                envFrom: *secrets
                resources:
                  # An 11B model takes 45 GB of disk, and a checkpoint of it 132 GB on its way to the bucket.
                  requests: {cpu: "14", memory: 54Gi, nvidia.com/gpu: 1, ephemeral-storage: 250Gi}
                  limits: {cpu: "14", memory: 54Gi, nvidia.com/gpu: 1}
