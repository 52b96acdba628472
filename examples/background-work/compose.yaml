name: reports
services:
  web:
    build: .
    command: [gunicorn, --bind, "0.0.0.0:8000", reports]
    depends_on: [redis]
    labels:
      rouse.enabled: "true"
      rouse.port: "8000"
      rouse.idle-seconds: 1m
      # Rouse asks here before it lets the project sleep.
      rouse.busy-check: /busy

  worker:
    build: .
    command: [rq, worker, --url, "redis://redis"]
    depends_on: [redis]
    labels:
      rouse.enabled: "true"
      rouse.port: none

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --protected-mode, "no"]
    volumes: ["data:/data"]
    labels:
      rouse.enabled: "true"

volumes:
  data:
