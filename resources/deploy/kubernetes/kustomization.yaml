# docs/guides/cluster.md says what to set here, and which secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
resources: [namespace.yaml, etcd.yaml, gateway.yaml, node.yaml]

images:
  - { name: aenv, newName: aenv, newTag: 0.1.0 }
  - { name: aenv-etcd, newName: aenv-etcd, newTag: 0.1.0 }

configMapGenerator:
  - name: aenv-cluster
    literals:
      - AENV_ETCD=http://etcd-0.etcd:2379,http://etcd-1.etcd:2379,http://etcd-2.etcd:2379
      - AENV_LOG_FORMAT=json
  - name: aenv-node
    literals:
      - AENV_REPOSITORY=s3://CHANGE-ME/aenv
      - AENV_PEERS=true
