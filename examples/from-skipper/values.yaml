profile: app
pools:
  enabled: true
  # This was --function-namespaces.
  namespaces: [default]
  # This Secret has Skipper's private key, as key.pem.
  keySecret: paseto
# Skipper's other settings keep their names.
env:
  SKIPPER_HEARTBEAT_TIMEOUT: 90s
  SKIPPER_SCALE_INTERVAL: 15s
