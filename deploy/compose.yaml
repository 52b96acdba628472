# Rouse, and an application that sleeps after 30 seconds without a request. In this directory:
#
#   export DOCKER_GID=$(stat -c %g /var/run/docker.sock)
#   docker compose up --detach
#   curl http://whoami.localhost:8082/
#   docker compose exec rouse rouse status
#   docker compose exec rouse rouse dashboard

name: example

services:
  rouse:
    image: rouse:0.1.0
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [up]
    environment:
      ROUSE_PLATFORM: docker
      ROUSE_LISTEN: 0.0.0.0:8082
      ROUSE_ADMIN_LISTEN: 0.0.0.0:9083
      ROUSE_STATE_DIR: /var/lib/rouse
    ports: ["127.0.0.1:8082:8082", "127.0.0.1:9083:9083"]
    volumes:
      # Whoever can use this socket is root on the machine, whatever the lines below take away.
      - /var/run/docker.sock:/var/run/docker.sock
      # This remembers which containers Rouse has stopped, for `rouse restore`.
      - state:/var/lib/rouse
    group_add: ["${DOCKER_GID:?set it to the group of /var/run/docker.sock, as a number}"]
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: unless-stopped
    # Requests in flight get this long to finish.
    stop_grace_period: 70s

  whoami:
    image: traefik/whoami
    labels:
      rouse.enabled: "true"
      rouse.hosts: whoami.localhost
      rouse.port: "80"
      rouse.idle-seconds: "30"

volumes:
  state:
