# These need the Prometheus Operator, and prometheus-adapter with the rules in ../prometheus-adapter.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nybble
spec:
  selector:
    matchLabels: {app: nybble}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 10s
      authorization:
        credentials: {name: nybble, key: api-key}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: nybble
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nybble}
  minReplicas: 1
  maxReplicas: 4
  # The larger of the two answers holds. A queue adds replicas. It empties once there are enough, so the
  # running requests are what keeps them: set that target to about two thirds of what one replica runs at once.
  metrics:
    - type: Pods
      pods:
        metric: {name: nybble_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods
      pods:
        metric: {name: nybble_requests_running}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 1, periodSeconds: 60} # the queue stays long while a new pod loads
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
