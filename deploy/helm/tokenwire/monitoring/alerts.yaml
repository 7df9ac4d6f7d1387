# docs/monitoring.md says what to do about each alert.
# Every selector has the same job matcher, which the Helm chart narrows to its own release.
groups:
  - name: tokenwire
    rules:
      - alert: TokenwireFrontendsDown
        expr: >-
          count by (namespace, job) (last_over_time(tokenwire_ready_backends{job=~".+"}[1h]))
          unless count by (namespace, job) (tokenwire_ready_backends{job=~".+"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No frontend of {{ $labels.job }} answers scrapes.
      - alert: TokenwireNoReadyBackend
        expr: min by (namespace, job) (tokenwire_ready_backends{job=~".+"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A frontend of {{ $labels.job }} has no backend to send requests to.
      - alert: TokenwireBackendUnreachable
        expr: >-
          max by (namespace, job) (tokenwire_known_backends{job=~".+"} - tokenwire_ready_backends{job=~".+"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A frontend of {{ $labels.job }} knows of backends that it cannot use.
      - alert: TokenwireRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+", outcome=~"generation_failed|unavailable"}[5m]))
          / sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail on the server's side."
      - alert: TokenwireRequestsRefused
        expr: >-
          sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+", outcome="overloaded"}[5m]))
          / sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} are refused for overload."
      - alert: TokenwireSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(tokenwire_time_to_first_token_seconds_bucket{job=~".+"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 to {{ $labels.job }} waits over 5 s for its first token.
      - alert: TokenwireSlowTokens
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(tokenwire_inter_token_latency_seconds_bucket{job=~".+"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in 20 from {{ $labels.job }} comes over 0.5 s after the one before.
      - alert: TokenwireQueueBacklog
        expr: avg by (namespace, job) (tokenwire_num_requests_waiting{job=~".+"}) > 16
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting at the backends of {{ $labels.job }}.
      - alert: TokenwireCachePressure
        expr: sum by (namespace, job, instance) (rate(tokenwire_num_preemptions_total{job=~".+"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.instance }} keeps running out of KV cache and computing sequences again.
      - alert: TokenwireBackendsLost
        expr: sum by (namespace, job) (increase(tokenwire_failovers_total{job=~".+", reason!="drained"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.job }} had to leave a backend that died or stalled.
      - alert: TokenwireKernelFallback
        expr: max by (namespace, job, instance) (tokenwire_kernel_fallbacks_total{job=~".+"}) > 0
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.instance }} runs on slower kernels than it should.
