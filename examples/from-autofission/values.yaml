gateway:
  enabled: false
capacity:
  enabled: true
# Copy these from Autofission's values. They keep their names.
controller:
  intervalSeconds: 15
  fetcherCpuRequest: 10m
  fetcherMemoryRequest: 16Mi
