# Three nodes, for Kubernetes 1.30 or later. They need the image, and a secret named raftstore with
# the keys `secret` and `token`. See docs/operating/deploy.md.

# Gives each pod its name. Nodes use TCP and UDP 17010 between them, straight to the pod.
apiVersion: v1
kind: Service
metadata:
  name: raftstore-peers
  labels: {app.kubernetes.io/name: raftstore}
spec:
  clusterIP: None
  # No node is ready until it has found the others.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: raftstore}
  ports:
    - {name: http, port: 17010}
---
# For clients. Any node answers any request.
apiVersion: v1
kind: Service
metadata:
  name: raftstore
  labels: {app.kubernetes.io/name: raftstore}
spec:
  selector: {app.kubernetes.io/name: raftstore}
  ports:
    - {name: http, port: 17010}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: raftstore
  labels: {app.kubernetes.io/name: raftstore}
spec:
  # A partition of three replicas can spare one, however many nodes there are.
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: raftstore}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: raftstore
  labels: {app.kubernetes.io/name: raftstore}
spec:
  serviceName: raftstore-peers
  replicas: 3
  # The founders wait for each other, so they must start together.
  podManagementPolicy: Parallel
  # Under Parallel, a rolling update deletes the highest pod even while a lower one is down, and no
  # disruption budget stops it. So a change restarts nothing until you run ./restart.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: raftstore}
  template:
    metadata:
      labels: {app.kubernetes.io/name: raftstore}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: raftstore}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: raftstore}
      containers:
        - name: master
          image: raftstore
          args:
            - serve
            - --id=auto
            - --advertise=$(POD_NAME).raftstore-peers:17010
            - --peers=1:raftstore-0.raftstore-peers:17010,2:raftstore-1.raftstore-peers:17010,3:raftstore-2.raftstore-peers:17010
            - --secret-file=/etc/raftstore/secret
            - --token-file=/etc/raftstore/token
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # For the client commands, under `kubectl exec`.
            - {name: MASTER_TOKEN_FILE, value: /etc/raftstore/token}
          ports:
            - {name: http, containerPort: 17010}
          # A node answers this from its start, and without a quorum.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # The service stops sending requests before the node stops taking them.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            # The store's cache, requests and HTTP's buffers each have 256 MiB or more, and the journal 128 MiB.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /etc/raftstore, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: raftstore, defaultMode: 288}  # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
