# One GPU per replica. This has not been run on a cluster.
# A pod does not start with a missing or empty key, so make one first:
#
#   kubectl create secret generic unmask --from-literal=api-key=$(openssl rand -hex 16)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: unmask
spec:
  replicas: 1
  strategy: # an old pod gives up its GPU first; with a GPU to spare, swap the two numbers to update without a gap
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: unmask}
  template:
    metadata:
      labels: {app: unmask}
    spec:
      terminationGracePeriodSeconds: 150 # the preStop pause, --drain-timeout, and a margin
      containers:
        - name: unmask
          image: unmask:0.1.0 # built from the Dockerfile and pushed to your registry
          args: [--model, JetLM/SDAR-1.7B-Chat, --served-model-name, unmask, --drain-timeout, "120"]
          env:
            - name: UNMASK_API_KEY
              valueFrom:
                secretKeyRef: {name: unmask, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          lifecycle:
            preStop: # requests keep coming until the Service has dropped this pod
              exec: {command: [sleep, "10"]}
          startupProbe: # up to 30 minutes to download and load the model
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: unmask
spec:
  selector: {app: unmask}
  ports:
    - {name: http, port: 8000, targetPort: http}
