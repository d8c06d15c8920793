groups:
  - name: moriio-proxy
    rules:
      - alert: MoriioProxyDown
        expr: up{job="moriio-proxy"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}
      - alert: MoriioNoUsablePair
        expr: moriio_proxy_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No prefill can pair with a decode. Run moriio-proxy status."}
      - alert: MoriioEngineDown
        # A dead engine is forgotten after a minute, so this looks back.
        expr: max_over_time(moriio_proxy_instance_state{state=~"down|unusable"}[10m]) == 1
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.role }} {{ $labels.address }} has been {{ $labels.state }}."}
      - alert: MoriioRequestsFail
        expr: >-
          sum by (instance) (rate(moriio_proxy_requests_total{outcome=~"error|overloaded"}[5m]))
          > 0.01 * sum by (instance) (rate(moriio_proxy_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests fail or are turned away."}
      - alert: MoriioTargetsMissed
        # Only requests that have a target are judged.
        expr: >-
          sum(rate(moriio_proxy_judged_requests_total{result!="in_time"}[5m]))
          > 0.1 * sum(rate(moriio_proxy_judged_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 10% of requests miss a latency target. Run moriio-proxy report."}
      - alert: MoriioHandoffsFail
        expr: increase(moriio_proxy_retries_total{cause=~"late_handoff|no_handoff"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "KV hand-offs fail ({{ $labels.cause }}). Run moriio-proxy verify."}
      - alert: MoriioRankEjected
        expr: avg_over_time(moriio_proxy_rank_ejected[5m]) > 0.5
        labels: {severity: warning}
        annotations: {summary: "Rank {{ $labels.rank }} of {{ $labels.address }} keeps failing."}
      - alert: MoriioRankHung
        expr: moriio_proxy_rank_hung == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Rank {{ $labels.rank }} of {{ $labels.address }} makes no progress."}
      - alert: MoriioPairBroken
        # failing, wrong_text, restart or kills_decodes. An unproven link only awaits its first check.
        expr: moriio_proxy_broken_pairs{cause!="unproven"} > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Pairs are out ({{ $labels.cause }}). moriio-proxy status has the cure."}
      - alert: MoriioReloadFailed
        expr: moriio_proxy_config_last_reload_successful == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} still has its old settings. See its log."}
      - alert: MoriioPingsRejected
        expr: rate(moriio_proxy_rejected_pings_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Pings are being dropped. moriio-proxy status says why."}
      - alert: MoriioSlowFirstToken
        expr: >-
          histogram_quantile(0.99, sum by (instance, le)
          (rate(moriio_proxy_time_to_first_token_seconds_bucket[5m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p99 time to first token is over 20 s."}
      - alert: MoriioRoleSaturated
        # Every replica of the proxy sees the same fleet, so their figures are not added up.
        expr: max by (model, role) (moriio_proxy_saturation) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.role }} of {{ $labels.model }} is over 90% full. Run moriio-proxy report."}
      - alert: MoriioRequestsLackPair
        # MoriioNoUsablePair stays silent while any other model has a pair.
        # The rate is the mean number of sequences that wait.
        expr: sum(rate(moriio_proxy_waited_seconds_total{reason="no_pair"}[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests wait for a usable pair. Run moriio-proxy status."}
      - alert: MoriioSlowHandoff
        expr: >-
          sum by (address) (rate(moriio_proxy_instance_stage_seconds_sum{stage="handoff"}[5m]))
          / sum by (address) (rate(moriio_proxy_instance_stage_seconds_count{stage="handoff"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Hand-offs to {{ $labels.address }} take over 5 s on average. Run moriio-proxy report."}
