apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dataservice
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dataservice}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # A pod that goes takes its share of the cache with it, so shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
