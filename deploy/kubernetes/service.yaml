# Headless: the name resolves to every ready pod, and clients read from all of them directly.
apiVersion: v1
kind: Service
metadata:
  name: dataservice
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: dataservice}
  ports:
    - {name: http, port: 8000, targetPort: http}
