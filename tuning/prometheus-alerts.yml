# Alert rules for flowhub. List this file under `rule_files`, and name the scrape job "flowhub".
# The last three need series for robots: see `robot_metrics` in docs/monitoring.md.
groups:
  - name: flowhub
    rules:
      - alert: FlowhubDown
        expr: up{job="flowhub"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: FlowhubDroppingMessages
        expr: |
          sum by (instance, reason) (rate(flowhub_messages_dropped_total{reason!~"no_subscriber|downsampled|spare|held"}[5m]))
            / on (instance) group_left
          sum by (instance) (rate(flowhub_messages_received_total[5m]) + rate(flowhub_messages_copied_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of messages are {{ $labels.reason }}; see flowhub flows --reason {{ $labels.reason }}"

      - alert: FlowhubClientsDroppingMessages
        expr: |
          sum by (instance, reason) (rate(flowhub_client_messages_dropped_total{reason!~"no_subscriber|downsampled|spare|superseded|held"}[5m]))
            / on (instance) group_left
          sum by (instance) (rate(flowhub_messages_received_total[5m]) + rate(flowhub_messages_copied_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Clients drop over 1% of messages as {{ $labels.reason }}; see flowhub clients --sort dropped"

      - alert: FlowhubKernelDrops
        expr: rate(flowhub_packets_dropped_total{reason="kernel_drops"}[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The sockets of {{ $labels.instance }} overflow; add shards or raise net.core.rmem_max"

      - alert: FlowhubShardBusy
        expr: rate(flowhub_shard_busy_seconds_total[5m]) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has little CPU to spare"

      - alert: FlowhubSlow
        expr: histogram_quantile(0.99, rate(flowhub_time_in_hub_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Messages wait over 50 ms in the hub; see flowhub clients --sort queued"

      - alert: FlowhubPathTooSlow
        expr: increase(flowhub_slow_path_warnings_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A path is too slow for its commands' TTL; see flowhub flows --class command"

      - alert: FlowhubStateNotSaved
        expr: flowhub_state_writable == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A hub cannot save revocations or holds; see flowhub stats"

      - alert: FlowhubStoreStalled
        expr: flowhub_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A hub cannot write or pass on stored messages; see flowhub stats"

      - alert: FlowhubSubscriptionBehind
        expr: flowhub_store_subscriptions_behind > 0
        labels: { severity: warning }
        annotations:
          summary: "Stored messages will soon be deleted unread; see flowhub stored subscriptions"

      - alert: FlowhubBackboneDown
        expr: flowhub_backbone_sharing == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A hub is cut off from its federation, or gets no revocations; see flowhub stats"

      - alert: FlowhubPeerLost
        expr: flowhub_peer_linked == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Hub {{ $labels.node }} is slow or out of reach"

      - alert: FlowhubR2rAlarm
        expr: increase(flowhub_r2r_alarms_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "An R2R unit raised an alarm; see flowhub r2r alarms"

      - alert: FlowhubRobotAbsent
        expr: flowhub_robot_state{state="absent"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.robot }} is enrolled and not connected"

      - alert: FlowhubRobotLossy
        expr: increase(flowhub_robot_lost_datagrams_total[5m]) / (increase(flowhub_robot_datagrams_total[5m]) > 100) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.robot }} loses over 5% of its {{ $labels.direction }}link"

      - alert: FlowhubCommandsExpiring
        expr: increase(flowhub_robot_expired_commands_total[5m]) > 10
        labels: { severity: critical }
        annotations:
          summary: "Commands for {{ $labels.robot }} are too old to deliver"
