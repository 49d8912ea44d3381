# For `promtool test rules`: every alert fires for the bad hub, and none for the good one.
rule_files: [../../tuning/prometheus-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="flowhub",instance="bad"}', values: 0x30 }
      - { series: 'up{job="flowhub",instance="good"}', values: 1x30 }
      - { series: 'flowhub_messages_received_total{instance="bad"}', values: 0+1000x30 }
      - { series: 'flowhub_messages_received_total{instance="good"}', values: 0+1000x30 }
      - { series: 'flowhub_messages_copied_total{instance="bad"}', values: 0x30 }
      - { series: 'flowhub_messages_copied_total{instance="good"}', values: 0x30 }
      - { series: 'flowhub_messages_dropped_total{instance="bad",reason="expired"}', values: 0+20x30 }
      - { series: 'flowhub_messages_dropped_total{instance="good",reason="expired"}', values: 0+5x30 }
      - { series: 'flowhub_messages_dropped_total{instance="bad",reason="no_subscriber"}', values: 0+500x30 }
      - { series: 'flowhub_messages_dropped_total{instance="good",reason="no_subscriber"}', values: 0+500x30 }
      - { series: 'flowhub_client_messages_dropped_total{instance="bad",reason="queue_full"}', values: 0+400x30 }
      - { series: 'flowhub_client_messages_dropped_total{instance="good",reason="queue_full"}', values: 0+5x30 }
      - { series: 'flowhub_client_messages_dropped_total{instance="good",reason="superseded"}', values: 0+400x30 }
      - { series: 'flowhub_packets_dropped_total{instance="bad",reason="kernel_drops"}', values: 0+1x30 }
      - { series: 'flowhub_packets_dropped_total{instance="good",reason="kernel_drops"}', values: 7x30 }
      - { series: 'flowhub_shard_busy_seconds_total{instance="bad",shard="0"}', values: 0+57x30 }
      - { series: 'flowhub_shard_busy_seconds_total{instance="good",shard="0"}', values: 0+30x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="bad",le="0.05"}', values: 0+90x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="good",le="0.05"}', values: 0+100x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="bad",le="0.1"}', values: 0+100x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="good",le="0.1"}', values: 0+100x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x30 }
      - { series: 'flowhub_time_in_hub_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x30 }
      - { series: 'flowhub_slow_path_warnings_total{instance="bad"}', values: 0+6x30 }
      - { series: 'flowhub_slow_path_warnings_total{instance="good"}', values: 2x30 }
      - { series: 'flowhub_r2r_alarms_total{instance="bad"}', values: 0+1x30 }
      - { series: 'flowhub_r2r_alarms_total{instance="good"}', values: 3x30 }
      - { series: 'flowhub_robot_state{instance="bad",robot="a",state="absent"}', values: 1x30 }
      - { series: 'flowhub_robot_state{instance="good",robot="a",state="connected"}', values: 1x30 }
      - { series: 'flowhub_robot_datagrams_total{instance="bad",robot="a",direction="up"}', values: 0+100x30 }
      - { series: 'flowhub_robot_datagrams_total{instance="good",robot="a",direction="up"}', values: 0+100x30 }
      - { series: 'flowhub_robot_lost_datagrams_total{instance="bad",robot="a",direction="up"}', values: 0+10x30 }
      - { series: 'flowhub_robot_lost_datagrams_total{instance="good",robot="a",direction="up"}', values: 0+1x30 }
      - { series: 'flowhub_robot_expired_commands_total{instance="bad",robot="a"}', values: 0+5x30 }
      - { series: 'flowhub_robot_expired_commands_total{instance="good",robot="a"}', values: 0+1x30 }
      - { series: 'flowhub_store_up{instance="bad"}', values: 0x30 }
      - { series: 'flowhub_store_up{instance="good"}', values: 1x30 }
      - { series: 'flowhub_store_subscriptions_behind{instance="bad"}', values: 1x30 }
      - { series: 'flowhub_store_subscriptions_behind{instance="good"}', values: 0x30 }
      - { series: 'flowhub_backbone_sharing{instance="bad"}', values: 0x30 }
      - { series: 'flowhub_backbone_sharing{instance="good"}', values: 1x30 }
      - { series: 'flowhub_peer_linked{instance="bad",node="2"}', values: 0x30 }
      - { series: 'flowhub_peer_linked{instance="good",node="2"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{instance="bad"}', value: 15 }]
