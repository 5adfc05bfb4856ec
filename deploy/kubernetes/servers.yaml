apiVersion: v1
kind: Service
metadata:
  name: servers
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the servers must find each other to become ready
  selector: { app: plait }
  ports:
    - { name: plait, port: 9092 }
    - { name: https, port: 9093 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: plait
spec:
  serviceName: servers
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 30  # so that caches of DNS know a pod's new address before the next one restarts
  selector: { matchLabels: { app: plait } }
  template:
    metadata:
      labels: { app: plait }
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
              labelSelector: { matchLabels: { app: plait } }
      containers:
        - name: plait
          image: plait
          args:
            - serve
            - --advertise=$(POD).servers.plait.svc:9092
            - --etcd=https://etcd-0.etcd.plait.svc:2379,https://etcd-1.etcd.plait.svc:2379,https://etcd-2.etcd.plait.svc:2379
            - --etcd-ca=/etc/etcd/ca.pem
            - --etcd-cert=/etc/etcd/server.pem
            - --etcd-key=/etc/etcd/server.key
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: PLAIT_CA, value: /etc/plait/ca.pem }  # for `kubectl exec`
          ports:
            - { name: plait, containerPort: 9092 }
            - { name: https, containerPort: 9093 }
          readinessProbe:
            httpGet: { scheme: HTTPS, path: /readyz, port: 9093 }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { scheme: HTTPS, path: /healthz, port: 9093 }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/plait }
            - { name: plait, mountPath: /etc/plait, readOnly: true }
            - { name: etcd, mountPath: /etc/etcd, readOnly: true }
      volumes:
        - { name: plait, secret: { secretName: plait, defaultMode: 0440 } }
        - { name: etcd, secret: { secretName: etcd, defaultMode: 0440 } }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plait
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: plait } }
