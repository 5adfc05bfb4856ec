# Three servers, their etcd, and workers for a stream job. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources: [namespace.yaml, etcd.yaml, servers.yaml, workers.yaml, network.yaml]
images:
  - name: plait
    newName: registry.invalid/plait  # where you pushed the image
    newTag: "1"
