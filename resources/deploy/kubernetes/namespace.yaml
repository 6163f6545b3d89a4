apiVersion: v1
kind: Namespace
metadata:
  name: aenv
  labels:
    # Nodes need KVM, cgroups and network namespaces.
    pod-security.kubernetes.io/enforce: privileged
