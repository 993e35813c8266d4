"""The image's health check: exits with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ["DATASERVICE_PORT"])
if os.environ.get("DATASERVICE_TLS_CERT"):
    # The certificate names the public host, and nothing secret is sent.
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    server: http.client.HTTPConnection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
else:
    server = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
server.request("GET", "/readyz")
sys.exit(server.getresponse().status != 200)
