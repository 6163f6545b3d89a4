apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: { app: gateway }
  ports:
    - { name: http, port: 8080 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: gateway }
  template:
    metadata:
      labels: { app: gateway }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: gateway
          image: aenv
          args: [gateway, --listen, "0.0.0.0:8080"]
          envFrom:
            - configMapRef: { name: aenv-cluster }
            - secretRef: { name: aenv }
          ports:
            - containerPort: 8080
          # It answers once it has read etcd, and goes on answering without it.
          startupProbe:
            httpGet: { path: /livez, port: 8080 }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /livez, port: 8080 }
          readinessProbe:
            httpGet: { path: /health, port: 8080 }
          lifecycle:
            preStop:
              # Until the service has stopped sending to it.
              exec: { command: [sleep, "10"] }
          resources:
            requests: { cpu: "1", memory: 256Mi }
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  minAvailable: 1
  selector:
    matchLabels: { app: gateway }
