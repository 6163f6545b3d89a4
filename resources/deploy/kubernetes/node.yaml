apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  selector:
    matchLabels: { app: node }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: node }
    spec:
      nodeSelector: { aenv: node }
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's first process then reaps what the server leaves.
      shareProcessNamespace: true
      # For the drain, and then for pausing and storing whatever found no room.
      terminationGracePeriodSeconds: 3600
      containers:
        - name: node
          image: aenv
          args: [--listen, "0.0.0.0:8000"]
          env:
            - name: AENV_NODE_ID
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: AENV_ADVERTISE
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
          envFrom:
            - configMapRef: { name: aenv-cluster }
            - configMapRef: { name: aenv-node }
            - secretRef: { name: aenv }
            - secretRef: { name: aenv-repository, optional: true }
          ports:
            - { containerPort: 8000, protocol: TCP }
            - { containerPort: 8000, protocol: UDP }
          # The first start makes the guests' images, and boots `base`.
          startupProbe:
            httpGet: { path: /livez, port: 8000 }
            periodSeconds: 5
            failureThreshold: 240
          # Ending the container ends its sandboxes, so a busy server gets minutes.
          livenessProbe:
            httpGet: { path: /livez, port: 8000 }
            timeoutSeconds: 10
            failureThreshold: 18
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - E2B_API_URL=http://gateway:8080 E2B_API_KEY="${AENV_API_KEY%%,*}" aenv node drain "$AENV_NODE_ID"
          securityContext: { privileged: true }
          volumeMounts:
            - { name: data, mountPath: /var/lib/aenv }
            # ublk's devices appear in the host's /dev.
            - { name: devices, mountPath: /dev }
      volumes:
        - name: data
          hostPath: { path: /var/lib/aenv, type: DirectoryOrCreate }
        - name: devices
          hostPath: { path: /dev, type: Directory }
