# Needs the Dask operator, the image from deploy/Dockerfile, a Secret bigtx-s3 with the AWS variables, and a
# ConfigMap bigtx-job that holds daily-log.toml with s3:// paths.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata: { name: bigtx }
spec:
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: bigtx
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 8GiB, --no-dashboard]
          envFrom: [{ secretRef: { name: bigtx-s3 } }]
          resources: { limits: { cpu: "4", memory: 8Gi } }
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: bigtx
          args: [dask, scheduler, --no-dashboard]
          env: # the operator retires workers through this API, which is off by default
            - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
              value: '["distributed.http.health", "distributed.http.scheduler.api"]'
          ports: [{ name: tcp-comm, containerPort: 8786 }, { name: http-dashboard, containerPort: 8787 }]
    service:
      type: ClusterIP
      selector: { dask.org/cluster-name: bigtx, dask.org/component: scheduler }
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard }
---
apiVersion: batch/v1
kind: CronJob
metadata: { name: bigtx }
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: { app.kubernetes.io/name: bigtx-job }
        spec:
          restartPolicy: Never
          containers:
            - name: job
              image: bigtx
              command: [sh, -c, bigtx job /job/daily-log.toml --date "$(date -u -d yesterday +%F)" --scheduler tcp://bigtx-scheduler:8786]
              envFrom: [{ secretRef: { name: bigtx-s3 } }]
              volumeMounts: [{ name: job, mountPath: /job }]
          volumes: [{ name: job, configMap: { name: bigtx-job } }]
---
# Anyone who reaches a scheduler or a worker can run code on it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: bigtx }
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: bigtx }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: bigtx }
        - podSelector:
            matchLabels: { app.kubernetes.io/name: bigtx-job }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
