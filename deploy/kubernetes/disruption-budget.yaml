apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dataservice
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dataservice}
