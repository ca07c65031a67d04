apiVersion: ray.io/v1
kind: RayService
metadata:
  name: hoi-serve
  labels: {idit-hoi/step: serve}
spec:
  upgradeStrategy: {type: None}  # a second cluster beside the first would be refused the store
  serveConfigV2: |
    applications:
      - name: hoi
        import_path: hoi_jobs.ray_service:build
        args:
          command: >-
            hoi serve --model models:/$MODEL@$ALIAS --store $STORE/service --set rendering.workers=$GPUS
