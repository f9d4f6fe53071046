# One job on a cluster of its own, for KubeRay 1.6 or later: `kubectl apply -f cluster/rayjob.yaml`.
# Fill in each REPLACE first; docs/cluster.md says what they need.
apiVersion: v1
kind: ConfigMap
metadata:
  name: edcap-dist-job
data:
  job.toml: |
    data = "sklearn:wine"
    # Each retry gets a new cluster, and continues from here.
    output = "s3://REPLACE/wine"

    [table]
    features = ["alcohol", "malic_acid", "flavanoids", "color_intensity", "hue", "magnesium", "proline"]

    [models.enae]
    recipe = "enae"

    [scan]
    cells = 32
    device = "cuda"

    [cluster]
    address = "auto"
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: edcap-dist
spec:
  entrypoint: edcap-dist run /job/job.toml
  # By default a RayJob has no deadline, is not tried again, and leaves its cluster running.
  activeDeadlineSeconds: 86400
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # This version tells the driver how many GPUs it may get.
      version: v2
      idleTimeoutSeconds: 60
    headGroupSpec:
      serviceType: ClusterIP
      # Its cores are the driver's.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &unprivileged
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: &image REPLACE/edcap-dist:0.1.0
              # The image asks for every GPU of its node. A worker gets its own from Kubernetes instead.
              env:
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and, off AWS, AWS_ENDPOINT_URL.
              envFrom: &credentials
                - secretRef: {name: edcap-dist-s3}
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
          volumes:
            - {name: job, configMap: {name: edcap-dist-job}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            # Add your provider's toleration for spot nodes here; a scan survives their loss.
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources:
                  requests: &worker {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: *worker
