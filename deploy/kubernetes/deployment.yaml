apiVersion: apps/v1
kind: Deployment
metadata:
  name: dataservice
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: dataservice}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dataservice}
    spec:
      # Or a Service of this name could set DATASERVICE_PORT, which is also the flag --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: dataservice}
      containers:
        - name: dataservice
          image: dataservice
          args: [serve, /config/config.yaml]
          env:
            - name: DATASERVICE_TOKEN
              valueFrom:
                secretKeyRef: {name: dataservice-token, key: token}
            - name: DATASERVICE_REPLICA_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: DATASERVICE_WORKERS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - {name: DATASERVICE_MEMORY, value: 26GiB}
            - {name: DATASERVICE_CACHE_SIZE, value: 24GiB}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 32Gi}
          # /healthz answers while datasets are being indexed; /readyz only after, and not while the server stops.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: dataservice-config}
        - name: data
          persistentVolumeClaim: {claimName: datasets, readOnly: true}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
