# The pods wait until the secret and the config map named totals exist. Copy this file for each job.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: totals
spec:
  replicas: 2
  strategy: { type: Recreate }  # so that two versions of a job never run at once
  selector: { matchLabels: { app: totals } }
  template:
    metadata:
      labels: { app: totals }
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
      containers:
        - name: worker
          image: plait
          args: [run, /jobs/job.py]
          env:
            - { name: PLAIT_SERVER, value: "servers.plait.svc:9092" }
            - { name: PLAIT_USER, value: totals }
            - { name: PLAIT_PASSWORD_FILE, value: /etc/plait/password }
            - { name: PLAIT_CA, value: /etc/plait/ca.pem }
            - { name: TMPDIR, value: /var/tmp }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: job, mountPath: /jobs, readOnly: true }
            - { name: login, mountPath: /etc/plait, readOnly: true }
            - { name: scratch, mountPath: /var/tmp }
      volumes:
        - { name: job, configMap: { name: totals } }
        - { name: login, secret: { secretName: totals, defaultMode: 0440 } }
        - { name: scratch, emptyDir: {} }
