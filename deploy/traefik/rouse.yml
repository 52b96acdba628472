# This leads every request to Rouse. Host is passed on as it is, and chooses the route there.
# Set ROUSE_LISTEN in Traefik's environment if Rouse is not at 127.0.0.1:8082.

http:
  routers:
    rouse:
      rule: PathPrefix(`/`)
      # A login goes in this list, such as a basicAuth or forwardAuth middleware, so that strangers wake nothing.
      middlewares: [edge]
      service: rouse
    # gRPC needs HTTP/2 all the way. Everything else is cheaper for Rouse as HTTP/1.1.
    rouse-grpc:
      rule: HeaderRegexp(`Content-Type`, `^application/grpc`)
      middlewares: [edge]
      service: rouse-grpc

  middlewares:
    # This is the edge, so what clients claim about themselves is dropped. Traefik replaces its own X-Forwarded headers
    # and X-Real-IP; these are the others. Many servers read _ as -.
    edge:
      headers:
        customRequestHeaders:
          Forwarded: ""
          True-Client-IP: ""
          X-Client-IP: ""
          X_Forwarded_For: ""
          X_Forwarded_Host: ""
          X_Forwarded_Prefix: ""
          X_Forwarded_Proto: ""
          X_Real_IP: ""

  services:
    rouse:
      loadBalancer:
        serversTransport: rouse
        servers:
          - url: 'http://{{ env "ROUSE_LISTEN" | default "127.0.0.1:8082" }}'
    rouse-grpc:
      loadBalancer:
        serversTransport: rouse
        servers:
          - url: 'h2c://{{ env "ROUSE_LISTEN" | default "127.0.0.1:8082" }}'

  serversTransports:
    # Traefik sets no limit on the wait for a response, so Rouse is the one to give up, and says why.
    rouse:
      forwardingTimeouts:
        # This is below the time after which Rouse closes an idle connection.
        idleConnTimeout: 60s
