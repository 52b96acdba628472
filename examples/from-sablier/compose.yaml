name: blog
services:
  web:
    image: nginx
    labels:
      sablier.enable: "true"
      sablier.group: blog
      traefik.enable: "true"
      traefik.http.routers.blog.rule: Host(`blog.localhost`)
      traefik.http.routers.blog.middlewares: blog-sablier
      traefik.http.services.blog.loadbalancer.server.port: "80"
      traefik.http.middlewares.blog-sablier.plugin.sablier.sablierUrl: http://sablier:10000
      traefik.http.middlewares.blog-sablier.plugin.sablier.group: blog
      traefik.http.middlewares.blog-sablier.plugin.sablier.sessionDuration: 5m
