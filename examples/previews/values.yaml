profile: app
namespaceSelector: rouse/enabled=true
# These apply to every preview.
config: |
  [defaults]
  waiting_page = true
  # An uptime check neither wakes a preview nor keeps it awake.
  monitors = [{ user_agent = "UptimeRobot" }]
