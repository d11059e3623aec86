# `ginrail train` or `ginrail sweep` on a Spot TPU slice of GKE, started again after each preemption.
#   kubectl apply -f scripts/launch/jobset.yaml
#   kubectl logs -f -l jobset.sigs.k8s.io/jobset-name=ginrail,batch.kubernetes.io/job-completion-index=0
# The cluster needs JobSet, and a node pool of this topology. The image needs `ginrail[tpu]` and your
# configs, and the service account needs the right to write in the bucket.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: ginrail
  annotations:
    # A node pool is one slice.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 10
    rules:
      - name: mistake_or_divergence
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code [23] "]
      - name: preemption
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          # One pod for each host: 16 chips, 4 on each.
          parallelism: 4
          completions: 4
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              # 2 is a mistake, 3 a run that diverged, and 75 a stop after saving.
              - action: FailJob
                onExitCodes: {containerName: ginrail, operator: In, values: [2, 3, 75]}
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: default
              # The time to save after SIGTERM. A Spot node gives less.
              terminationGracePeriodSeconds: 300
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
                cloud.google.com/gke-tpu-topology: 4x4
                cloud.google.com/gke-spot: "true"
              containers:
                - name: ginrail
                  image: REGION-docker.pkg.dev/PROJECT/REPOSITORY/ginrail
                  # With no shell between, so that the signal reaches it.
                  command: [ginrail]
                  args:
                    - train
                    # Or in its place:
                    # - sweep
                    # - --sweep=grid.yaml
                    - --config=reformer.gin
                    - --data=gs://BUCKET/text
                    - --output_dir=gs://BUCKET/run
                  resources:
                    limits:
                      google.com/tpu: "4"
