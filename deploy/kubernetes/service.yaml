apiVersion: v1
kind: Service
metadata:
  name: nybble
spec:
  selector: {app: nybble}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nybble
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nybble}
