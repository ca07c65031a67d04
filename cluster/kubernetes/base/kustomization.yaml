apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [shared.yaml, cluster.yaml, jobs.yaml, service.yaml]

configMapGenerator:
  - name: hoi-settings
    literals:
      - STORE=s3://team
      - MLFLOW_TRACKING_URI=http://mlflow.mlflow.svc.cluster.local:5000
      - RECIPE=wan14b
      - RUN=run  # another name for each new model: the same one resumes
      - MODEL=hands
      - ALIAS=champion  # what catalog and serve use; train sets only candidate
      - HF_HOME=/models/huggingface
      - TORCH_HOME=/models/torch
      - HOI_HOME=/models/hoi
    options:
      disableNameSuffixHash: true  # kustomize would not rename it inside Ray's resources
      labels: {idit-hoi/step: shared}

labels:
  - pairs:
      app.kubernetes.io/part-of: idit-hoi
      kueue.x-k8s.io/queue-name: hoi

# Every job, and the service, gets a cluster of its own from the one in cluster.yaml.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig]
        options: {create: true}
  - source: {kind: RayJob, name: hoi-doctor, fieldPath: spec.submitterPodTemplate}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate]
        options: {create: true}

transformers:
  - |-
    apiVersion: builtin
    kind: PatchTransformer
    metadata: {name: training-decodes-no-video}
    target: {kind: RayJob, name: hoi-train}
    patch: |-
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/1}
