# Four nodes of 8 H100s, and four CPU workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base]

configMapGenerator:
  - name: hoi-settings
    behavior: merge
    literals:
      - NODES=4
      - GPUS=32
      - ULYSSES=2  # a batch of 16 videos would leave half of the GPUs idle

replacements:
  - source: {kind: ConfigMap, fieldPath: data.NODES}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.*.replicas
          - spec.rayClusterSpec.workerGroupSpecs.*.minReplicas
          - spec.rayClusterSpec.workerGroupSpecs.*.maxReplicas
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.workerGroupSpecs.*.replicas
          - spec.rayClusterConfig.workerGroupSpecs.*.minReplicas
          - spec.rayClusterConfig.workerGroupSpecs.*.maxReplicas
