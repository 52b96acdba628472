# Traefik in front of Rouse on one machine:
#   cd deploy/traefik && traefik --configFile=traefik.yml
# This file has the ports, and rouse.yml the way to Rouse.

global:
  checkNewVersion: false

entryPoints:
  web:
    address: 127.0.0.1:8000
    transport:
      respondingTimeouts:
        # The default of 60 s would cut an upload that has waited for a slow wake.
        readTimeout: 730s
  websecure:
    address: 127.0.0.1:8443
    transport:
      respondingTimeouts:
        readTimeout: 730s
    http:
      # Without more, Traefik shows a certificate of its own making. For real ones, add a resolver under
      # certificatesResolvers, and name it here as certResolver, with your hosts under domains.
      tls: {}

providers:
  file:
    filename: rouse.yml
