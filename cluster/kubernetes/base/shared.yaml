apiVersion: v1
kind: ServiceAccount
metadata:
  name: hoi  # annotate it for your cloud's workload identity, in place of keys in the secret
  labels: {idit-hoi/step: shared}
automountServiceAccountToken: false
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hoi-models  # base models and bundles, downloaded once for all nodes and jobs
  labels: {idit-hoi/step: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
