http:
  routers:
    rouse:
      # List each host that Sablier looked after.
      rule: Host(`blog.localhost`)
      # This beats the routers of the containers' own labels, which would lead past Rouse.
      priority: 10000
      service: rouse
  services:
    rouse:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:8082
