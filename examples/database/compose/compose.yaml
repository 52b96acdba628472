name: shop
services:
  web:
    image: example/shop
    command: [gunicorn, --bind, "0.0.0.0:8000", shop.wsgi]
    environment: &database
      DB_SERVICE_HOST: db
      PGPASSWORD: ${DB_PASSWORD:?}
    depends_on:
      migrate: { condition: service_completed_successfully }
    labels:
      rouse.enabled: "true"
      rouse.hosts: shop.example.com
      rouse.port: "8000"
      rouse.idle-seconds: 10m

  # This has no label. It runs at each wake, as it does with `docker compose up`.
  migrate:
    image: example/shop
    command: [python, manage.py, migrate]
    environment: *database
    depends_on:
      db: { condition: service_healthy }

  db:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${DB_PASSWORD:?}
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck: { test: pg_isready -h localhost -U shop }
    labels:
      rouse.enabled: "true"

volumes:
  data:
