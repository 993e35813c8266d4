apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  - name: dataservice
    newName: registry.example.com/dataservice
    newTag: "0.1.0"
# Its name carries a hash of its content, so an edit rolls the pods.
configMapGenerator:
  - name: dataservice-config
    files: [config.yaml]
