# Alert rules for Prometheus. The thresholds are starting points: set them to what your users need.
groups:
  - name: neuron-shard
    rules:
      - alert: NeuronShardServerDown
        # Any target that was one of our servers within the last hour.
        expr: up == 0 and on (job, instance) count_over_time(neuron_shard_replica_up[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. The last line of its log has the cause."
      - alert: NeuronShardReplicaDown
        expr: neuron_shard_replica_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} is down. The server's log says why."
      - alert: NeuronShardRequestsFail
        # Only the failures that are the server's own, and not a client's mistakes or hang-ups.
        expr: >
          sum by (job, instance) (rate(tgi_request_failure{err=~"generation|incomplete_generation"}[5m]))
          / sum by (job, instance) (rate(tgi_request_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail."
      - alert: NeuronShardOverloaded
        expr: sum by (job, instance) (rate(tgi_request_failure{err="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests with 429. Add replicas or instances."
      - alert: NeuronShardSlowFirstToken
        expr: >
          histogram_quantile(0.9,
            sum by (job, instance, le) (rate(neuron_shard_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten to {{ $labels.instance }} waits over 5 s for its first token."
