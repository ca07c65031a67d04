# $NAME comes from hoi-settings. Only training is retried: KubeRay takes every status but 0 for a failure, also 3.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hoi-doctor
  labels: {idit-hoi/step: doctor}
spec:
  entrypoint: hoi doctor --recipe $RECIPE --storage $STORE --set cluster.workers=$GPUS
  shutdownAfterJobFinishes: true
  submitterPodTemplate:  # of every job; its pod keeps the log after the cluster has gone
    spec:
      restartPolicy: Never
      serviceAccountName: hoi
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: ray-job-submitter
          image: idit-hoi
          envFrom:
            - configMapRef: {name: hoi-settings}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            limits: {cpu: 1, memory: 1Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hoi-prepare
  labels: {idit-hoi/step: prepare}
spec:
  entrypoint: hoi prepare $STORE/recordings --recipe $RECIPE --out $STORE/dataset --cache $STORE/cache
  shutdownAfterJobFinishes: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hoi-train
  labels: {idit-hoi/step: train}
spec:
  entrypoint: >-
    hoi train $STORE/dataset --out $STORE/$RUN --register $MODEL
    --set cluster.workers=$GPUS --set cluster.ulysses=$ULYSSES
  backoffLimit: 3  # on a new cluster, from the last checkpoint
  shutdownAfterJobFinishes: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hoi-evaluate
  labels: {idit-hoi/step: evaluate}
spec:
  entrypoint: >-
    hoi evaluate $STORE/held-out --model models:/$MODEL@candidate --out $STORE/scores --cache $STORE/cache
  shutdownAfterJobFinishes: true
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hoi-catalog
  labels: {idit-hoi/step: catalog}
spec:
  entrypoint: >-
    hoi catalog $STORE/videos $STORE/products --model models:/$MODEL@$ALIAS
    --out $STORE/results --cache $STORE/cache --max-gpu-hours 500
  shutdownAfterJobFinishes: true
