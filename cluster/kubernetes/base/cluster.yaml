apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: template
  annotations: {config.kubernetes.io/local-config: "true"}  # only copied, never applied
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}  # KubeRay makes the token, and hands it to every pod
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # the driver has the head to itself
    template:
      spec:
        serviceAccountName: hoi
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: idit-hoi
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            envFrom: &environment
              - configMapRef: {name: hoi-settings}
              - secretRef: {name: hoi-secrets}
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            resources:
              limits: {cpu: 8, memory: 32Gi}
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: models, persistentVolumeClaim: {claimName: hoi-models}}
          - {name: shared-memory, emptyDir: {medium: Memory}}  # up to the pod's memory
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: hoi
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: idit-hoi
              envFrom: *environment
              securityContext: *unprivileged
              resources:
                # Eight workers each hold their share of a checkpoint, or an offloaded DiT, in host memory.
                limits: {nvidia.com/gpu: 8, cpu: 64, memory: 768Gi}
              volumeMounts: *mounts
          volumes: *volumes
    - groupName: cpu  # decodes, cuts and encodes video
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: hoi
          securityContext: *user
          containers:
            - name: ray
              image: idit-hoi
              envFrom: *environment
              securityContext: *unprivileged
              resources:
                limits: {cpu: 30, memory: 96Gi}
              volumeMounts: *mounts
          volumes: *volumes
