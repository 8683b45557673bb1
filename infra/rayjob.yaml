# kubectl apply -f infra/rayjob.yaml
# The secret `prospect` contains the AWS keys and MLFLOW_TRACKING_URI.
# A RayJob that has finished or failed does not run again. To resume its run from the outputs on S3:
# kubectl delete -f infra/rayjob.yaml && kubectl apply -f infra/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: prospect
spec:
  entrypoint: >-
    prospect run paper --out s3://BUCKET/runs/paper data_root=s3://BUCKET/data
    model.spatial.weights=s3://BUCKET/data/checkpoints/cut3r_512_dpt_4_64.pth
    simulator.python=/opt/habitat/bin/python
  backoffLimit: 3  # Retries after a head failure. A failed worker is replaced while the job continues.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:  # Do not schedule the head on pre-emptible nodes.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: prospect
              envFrom: &secret [{secretRef: {name: prospect}}]
              resources: {limits: {cpu: 4, memory: 32Gi, ephemeral-storage: 200Gi}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: worker
                image: prospect
                envFrom: *secret
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "570"}]  # Time to save a snapshot.
                # Disk: a snapshot being uploaded (97 GB), another downloaded to resume (97 GB), the backbone
                # from the hub, checkpoints and scenes. A limit without a request is also the request.
                resources: {limits: {cpu: 64, memory: 512Gi, ephemeral-storage: 400Gi, nvidia.com/gpu: 8}}
