# Empty, so that no token is ever committed. The pods wait until it has one:
#   kubectl patch secret dataservice-token -p "{\"stringData\": {\"token\": \"$(openssl rand -hex 24)\"}}"
apiVersion: v1
kind: Secret
metadata:
  name: dataservice-token
type: Opaque
