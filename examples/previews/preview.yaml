apiVersion: v1
kind: Namespace
metadata:
  name: pr-1234
  # These two lines are all that is Rouse's.
  labels: { rouse/enabled: "true" }
  annotations: { rouse/idle-seconds: 30m }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: web, namespace: pr-1234 }
spec:
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      containers: [{ name: web, image: "nginx:1.29", ports: [{ containerPort: 80 }] }]
---
apiVersion: v1
kind: Service
metadata: { name: web, namespace: pr-1234 }
spec:
  selector: { app: web }
  ports: [{ name: http, port: 80 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: cache, namespace: pr-1234 }
spec:
  selector: { matchLabels: { app: cache } }
  template:
    metadata: { labels: { app: cache } }
    spec:
      containers: [{ name: cache, image: "redis:8", ports: [{ containerPort: 6379 }] }]
---
apiVersion: v1
kind: Service
metadata: { name: cache, namespace: pr-1234 }
spec:
  selector: { app: cache }
  ports: [{ name: redis, port: 6379 }]
