# docs/deploy.md explains these. image.repository and model.id are required.

image:
  repository: ""  # where you pushed the image of deploy/Dockerfile, or of Dockerfile.libnrt for a new driver
  tag: ""  # the chart's appVersion if empty
  pullPolicy: ""  # Always with export.enabled, and otherwise IfNotPresent
  pullSecrets: []

model:
  id: ""  # a hub id, an s3:// prefix, or a folder in one of extraVolumes
  revision: ""

# Any variable of docs/settings.md, such as MAX_BATCH_SIZE, NEURON_SHARD_REPLICAS or LORA_ADAPTERS.
settings: {}

# Secrets that exist already, each by its name and the key within it.
hubToken:
  secretName: ""
  key: token
apiKey:
  secretName: ""
  key: key

neuron:
  resource: aws.amazon.com/neuron  # whole chips of two cores; aws.amazon.com/neuroncore counts cores
  count: 1  # for each pod; 0 requests none, for the CPU image
  deviceGroup: null  # the id of the group that owns /dev/neuron*, where the nodes restrict them to one

# Another release in this namespace. The pods then run only on its nodes, on the cores that it leaves.
beside: ""

pods: 1  # without autoscaling

resources:
  requests:
    cpu: 2
    memory: 10Gi

service:
  type: ClusterIP
  port: 80
  annotations: {}

startupSeconds: 7200  # for downloading, compiling and loading

shutdown:
  delaySeconds: 5  # of serving on, while the cluster stops sending requests
  drainSeconds: 60  # for running requests to finish

# A pod that surges needs free devices, and waits for ever on a cluster that has none.
rollingUpdate:
  maxSurge: 0
  maxUnavailable: 1

cache:
  persistent: true  # false gives each pod an empty folder, so that each one downloads and compiles
  existingClaim: ""
  accessMode: ReadWriteOnce  # also that of an existing claim
  storageClass: ""
  size: 200Gi

# Compiles once in a job that needs no device. The pods wait for its artifact, and serve that.
export:
  enabled: false
  rollout: ""  # empty has every upgrade look at the model again; any other text, only when that text changes
  resources:
    requests:
      cpu: 4
      memory: 32Gi
  nodeSelector:
    kubernetes.io/arch: amd64
  tolerations: []

autoscaling:
  enabled: false
  minPods: 1
  maxPods: 4
  queuedPerPod: 4  # the mean of tgi_queue_size to aim for: requests, or an encoder's texts
  scaleDownSeconds: 900  # a pod is slow to come back

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Changing every file's group at each start would be slow, and the cache would take the files for new.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# AWS's Neuron scheduler extension is required for more than one chip or core, short of a whole node.
schedulerName: ""
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations:
  - key: aws.amazon.com/neuron
    operator: Exists
    effect: NoSchedule
extraVolumes: []
extraVolumeMounts: []
