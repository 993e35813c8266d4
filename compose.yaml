# docker compose up                                    the demo, on 127.0.0.1:8000
# DATA=~/photos BIND=0.0.0.0 docker compose up         a folder of images, for other machines too
# DATA=./project CONFIG=service.yaml docker compose up a config in that folder
# docker compose --profile replicas up                 three more replicas, on ports 8001 to 8003
#
# Clients need the token: export DATASERVICE_TOKEN=$(docker compose exec -T dataservice cat /state/token)

x-server: &server
  build: .
  command: serve ${DATA:+/data/${CONFIG:-}}
  user: ${RUN_AS:-10001}
  volumes:
    - type: bind
      source: ${DATA:-./deploy}
      target: /data
      read_only: true
      bind: {create_host_path: false}
    - state:/state
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true

services:
  dataservice:
    <<: *server
    image: dataservice
    ports: ["${BIND:-127.0.0.1}:${PORT:-8000}:8000"]
    environment:
      DATASERVICE_PUBLIC_URL: http://127.0.0.1:${PORT:-8000}
      DATASERVICE_TOKEN:
      DATASERVICE_READ_TOKEN:
      DATASERVICE_WORKERS:
      DATASERVICE_MEMORY:
      DATASERVICE_CACHE_SIZE:

  # In this network, http://replica:8000 names them all. They share the state volume, and so the token.
  replica:
    <<: *server
    profiles: [replicas]
    deploy: {replicas: 3}
    ports: ["${BIND:-127.0.0.1}:8001-8003:8000"]
    environment:
      DATASERVICE_PUBLIC_URL: http://replica:8000
      DATASERVICE_TOKEN:
      DATASERVICE_READ_TOKEN:
      DATASERVICE_WORKERS: ${DATASERVICE_WORKERS:-2}
      DATASERVICE_MEMORY: ${DATASERVICE_MEMORY:-2GiB}
      DATASERVICE_CACHE_SIZE:

volumes:
  state:
