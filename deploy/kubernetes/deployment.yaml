# First: kubectl create secret generic nybble --from-literal=api-key=KEY [--from-literal=hf-token=TOKEN]
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nybble
spec:
  # There is no `replicas`, so that applying this again does not undo the autoscaler's choice.
  selector:
    matchLabels: {app: nybble}
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # with no GPU to spare, swap the two numbers
  template:
    metadata:
      labels: {app: nybble}
    spec:
      terminationGracePeriodSeconds: 40 # the preStop pause, the grace period, and time to exit
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: nybble
          image: registry.example/nybble:cuda12 # where you pushed it
          env:
            - {name: NYBBLE_SERVE_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: NYBBLE_SERVE_DEVICE, value: cuda}
            - {name: NYBBLE_SERVE_TP, value: "1"} # as many as nvidia.com/gpu
            - {name: NYBBLE_SERVE_GRACE_PERIOD, value: "25"}
            - name: NYBBLE_API_KEYS
              valueFrom:
                secretKeyRef: {name: nybble, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: nybble, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 23333}
          resources:
            # No limit on CPU: a throttled engine leaves the GPU idle.
            requests: {cpu: "3", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          startupProbe: # 30 minutes, for a download
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # Requests still arrive until every node has heard that the pod is going. Kubernetes 1.30 or newer.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data # a ReadWriteMany claim here saves each new pod the download
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm # for NCCL, with --tp
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
