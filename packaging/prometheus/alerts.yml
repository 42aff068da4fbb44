# Example alerts for the metrics of "xfab metrics", "xfab up --metrics" and fabric/metrics.
groups:
  - name: xfab
    rules:
      # Leave this out where kernel UDP is what you run.
      - alert: XfabFallback
        expr: xfab_endpoint_path_peers{use="receive", path=~"udp|tcp"} > 0
        for: 1m
        annotations:
          summary: "{{ $labels.name }} hears {{ $value }} peers by kernel {{ $labels.path }}; xfab status says why"

      - alert: XfabEndpointSilent
        expr: xfab_endpoint_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.name }} is stopped, or starved of CPU"

      - alert: XfabBacklog
        expr: xfab_endpoint_backlog_seconds{direction="in"} > 30
        annotations:
          summary: "{{ $labels.name }} holds up a sender with messages that it does not receive"

      - alert: XfabPeersLost
        expr: increase(xfab_endpoint_lost_peers_total[5m]) > 0
        annotations:
          summary: "{{ $labels.name }} loses peers: {{ $labels.cause }}"

      - alert: XfabRetransmits
        expr: >
          rate(xfab_endpoint_retransmits_total[5m])
          / sum without (direction, link) (rate(xfab_endpoint_packets_total{direction="out"}[5m])) > 0.02
        for: 5m
        annotations:
          summary: "{{ $labels.name }} sends {{ $value | humanizePercentage }} of its packets again"
