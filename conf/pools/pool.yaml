# The same pool on Kubernetes. It needs the ConfigMap that docs/guides/tenant-pools.md makes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: echo
spec:
  replicas: 2
  selector:
    matchLabels:
      skipper/deployment: echo
    # A claim adds this label, so the ReplicaSet lets the pod go and makes another.
    matchExpressions:
      - { key: skipper/tenant, operator: DoesNotExist }
  template:
    metadata:
      labels:
        skipper/deployment: echo
      annotations:
        skipper/port: http
    spec:
      automountServiceAccountToken: false
      containers:
        - name: tenant
          image: node:22-slim
          command: [node, /app/tenant.mjs]
          env:
            - name: ROUSE_PASETO_PUBLIC_KEY
              valueFrom:
                configMapKeyRef: { name: echo, key: key.pub.pem }
          ports:
            - { name: http, containerPort: 3000 }
          readinessProbe:
            tcpSocket: { port: http }
            periodSeconds: 1
          volumeMounts:
            - { name: code, mountPath: /app }
      volumes:
        - name: code
          configMap: { name: echo }
