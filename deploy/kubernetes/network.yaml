# Nothing may connect to a pod of this namespace, but for what the later policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector: { matchLabels: { app: etcd } }
  ingress:
    - from: [{ podSelector: { matchLabels: { app: plait } } }]
      ports: [{ port: 2379 }]
    - from: [{ podSelector: { matchLabels: { app: etcd } } }]
      ports: [{ port: 2380 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: servers
spec:
  podSelector: { matchLabels: { app: plait } }
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: { matchLabels: { plait-client: "true" } }
      ports: [{ port: 9092 }, { port: 9093 }]
