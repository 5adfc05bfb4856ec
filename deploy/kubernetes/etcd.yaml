apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the nodes must find each other to become ready
  selector: { app: etcd }
  ports:
    - { name: client, port: 2379 }
    - { name: peer, port: 2380 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 30
  selector: { matchLabels: { app: etcd } }
  template:
    metadata:
      labels: { app: etcd }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:  # two on one node would fail together
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: { matchLabels: { app: etcd } }
      containers:
        - name: etcd
          image: gcr.io/etcd-development/etcd:v3.6.16
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD).etcd.plait.svc:2379
            - --initial-advertise-peer-urls=https://$(POD).etcd.plait.svc:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd.plait.svc:2380,etcd-1=https://etcd-1.etcd.plait.svc:2380,etcd-2=https://etcd-2.etcd.plait.svc:2380
            - --pre-vote=true
            - --client-cert-auth
            - --trusted-ca-file=/etc/etcd/ca.pem
            - --cert-file=/etc/etcd/server.pem
            - --key-file=/etc/etcd/server.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/etc/etcd/ca.pem
            - --peer-cert-file=/etc/etcd/server.pem
            - --peer-key-file=/etc/etcd/server.key
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          readinessProbe:
            httpGet: { path: /health, port: 2381 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/etcd }
            - { name: etcd, mountPath: /etc/etcd, readOnly: true }
      volumes:
        - { name: etcd, secret: { secretName: etcd, defaultMode: 0440 } }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 4Gi } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: etcd
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: etcd } }
