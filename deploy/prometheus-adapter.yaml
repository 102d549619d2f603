# Values for prometheus-adapter's Helm chart. They give kubernetes/scaling.yaml its two metrics.
rules:
  custom:
    - seriesQuery: '{__name__=~"vllm:num_requests_(waiting|running)",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^vllm:num_requests_(waiting|running)$
        as: nybble_requests_${1}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
