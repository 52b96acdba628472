# promtool test rules alerts.test.yml
# All is well for half an hour, and then everything goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rouse-proxy", instance="a"}', values: 1x30 0x30 }
      - { series: 'rouse_link_up{instance="a"}', values: 1x30 0x30 }
      - { series: 'rouse_owner{instance="a"}', values: 1x30 0x30 }
      - { series: 'rouse_owner{instance="b"}', values: 0x61 }
      - { series: 'rouse_config_ok', values: 1x30 0x30 }
      - { series: 'rouse_instance_failures_total{service="a/b"}', values: 0x30 0+1x30 }
      - { series: 'rouse_requests_total{service="a/b", code="200"}', values: 0+10x61 }
      - { series: 'rouse_refusals_total{service="a/b", reason="service_busy"}', values: 0x30 0+1x30 }
      - { series: 'rouse_wake_duration_seconds_bucket{service="a/b", le="30"}', values: 0+1x30 30x30 }
      - { series: 'rouse_wake_duration_seconds_bucket{service="a/b", le="60"}', values: 0+1x61 }
      - { series: 'rouse_wake_duration_seconds_bucket{service="a/b", le="+Inf"}', values: 0+1x61 }
      - { series: 'rouse_pool_unassigned{service="a/p"}', values: 2x30 0x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 29m, exp_samples: [] }
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 50m
        exp_samples: [{ labels: "{}", value: 8 }]
  # A release may have any name, and so may its job.
  - interval: 1m
    input_series:
      - { series: 'up{job="sleepy-metrics", instance="a"}', values: 1x30 0x30 }
      - { series: 'rouse_link_up{job="sleepy-metrics", instance="a"}', values: 1x30 stale }
      - { series: 'up{job="something-else", instance="c"}', values: 1x30 0x30 }
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="RouseDown", alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: '{job="sleepy-metrics"}', value: 1 }]
