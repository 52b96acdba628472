# Alert rules for Prometheus. docs/reference/troubleshooting.md says what to do about each reason.
groups:
  - name: rouse
    rules:
      # A job of any other name is known by the metrics that it has had.
      - alert: RouseDown
        expr: >-
          up{job=~"rouse.*"} == 0
          or (up == 0 and on (job) (last_over_time(rouse_link_up[1d]) or last_over_time(rouse_owner[1d])))
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} cannot be scraped."
      - alert: RouseLinkDown
        expr: >-
          rouse_link_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The proxy at {{ $labels.instance }} has no controller, so nothing wakes through it."
      - alert: RouseNoOwner
        expr: >-
          max without (instance, pod) (rouse_owner) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No controller is the owner, so nothing wakes."
      - alert: RouseConfigurationRefused
        expr: >-
          rouse_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The files on disk are not in force; `rouse check` says why."
      - alert: RouseInstancesFailing
        expr: >-
          increase(rouse_instance_failures_total[10m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Instances of {{ $labels.service }} keep failing; `rouse status` says how."
      - alert: RouseRefusingRequests
        expr: >-
          sum by (service, reason) (rate(rouse_refusals_total{reason=~"service_busy|gateway_busy|no_capacity|unavailable|start_.+|upstream_failed|request_timeout"}[5m]))
          / on (service) group_left sum by (service) (rate(rouse_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the requests to {{ $labels.service }} get {{ $labels.reason }}."
      - alert: RouseSlowWakes
        expr: >-
          histogram_quantile(0.9, sum by (service, le) (rate(rouse_wake_duration_seconds_bucket[30m]))) > 30
        labels: { severity: warning }
        annotations:
          summary: "Requests wait over 30 s for {{ $labels.service }} to wake."
      - alert: RousePoolEmpty
        expr: >-
          rouse_pool_unassigned == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The pool {{ $labels.service }} has no instance for a new tenant."
