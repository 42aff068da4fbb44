# For "make test-alerts". Each alert must fire for the endpoint "bad" and not for "good".
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'xfab_endpoint_path_peers{name="bad",use="receive",path="udp"}', values: 2x15}
      - {series: 'xfab_endpoint_path_peers{name="good",use="receive",path="ring"}', values: 2x15}
      - {series: 'xfab_endpoint_path_peers{name="good",use="send",path="udp"}', values: 2x15}
      - {series: 'xfab_endpoint_path_peers{name="good",use="bulk",path="tcp"}', values: 2x15}
      - {series: 'xfab_endpoint_up{name="bad"}', values: 0x15}
      - {series: 'xfab_endpoint_up{name="good"}', values: 1x15}
      - {series: 'xfab_endpoint_backlog_seconds{name="bad",direction="in"}', values: 0+60x15}
      - {series: 'xfab_endpoint_backlog_seconds{name="good",direction="in"}', values: 1x15}
      - {series: 'xfab_endpoint_lost_peers_total{name="bad",cause="silent"}', values: 0+1x15}
      - {series: 'xfab_endpoint_lost_peers_total{name="good",cause="silent"}', values: 3x15}
      - {series: 'xfab_endpoint_retransmits_total{name="bad"}', values: 0+100x15}
      - {series: 'xfab_endpoint_retransmits_total{name="good"}', values: 0+1x15}
      - {series: 'xfab_endpoint_packets_total{name="bad",direction="out",link="xdp"}', values: 0+1000x15}
      - {series: 'xfab_endpoint_packets_total{name="good",direction="out",link="xdp"}', values: 0+1000x15}
    promql_expr_test:
      - expr: count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="XfabFallback",name="bad"}', value: 1}
          - {labels: '{alertname="XfabEndpointSilent",name="bad"}', value: 1}
          - {labels: '{alertname="XfabBacklog",name="bad"}', value: 1}
          - {labels: '{alertname="XfabPeersLost",name="bad"}', value: 1}
          - {labels: '{alertname="XfabRetransmits",name="bad"}', value: 1}
