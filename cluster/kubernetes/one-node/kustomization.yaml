# One node of 8 H100s, and one CPU worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base]

configMapGenerator:
  - name: hoi-settings
    behavior: merge
    literals: [GPUS=8, ULYSSES=1]
