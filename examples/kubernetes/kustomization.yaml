apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
  - policies.yaml
configMapGenerator:
  - name: moriio-proxy
    files: [config.toml]
images:
  # Build the Dockerfile, push it, and name it here.
  - name: moriio-proxy
    newName: registry.example/moriio-proxy
    newTag: 0.1.0
