def check(holds; text): "\(if holds then "ok  " else "FAIL" end) \(text)";
def percent: . * 1000 | round / 10;
def quarter($index): .[(length * $index / 4 | floor):(length * ($index + 1) / 4 | floor)];
def dropped_messages:
    [.lost, .expired, .rate_limited, .not_active, .no_subscriber, .downsampled, .queue_full,
     .ring_full, .slow_subscriber, .superseded, .over_quota, .held, .flow_closed] | add;
def tables:
    [.connections, .flows, .subscriptions, .deliveries, .services,
     (.shards[] | .connections, .sources, .relays, .contexts, .reassembly_bytes)];

[$run[0], $before[0], $after[0]] as [$run, $before, $after]
| ($run.classes | INDEX(.name)) as $class
| (($run.expected - $run.generator.unsent) / $run.seconds | round) as $offered
| ($resident | [quarter(1, 3) | {mean: (add / length | round), peak: max}]) as [$early, $late]
| ([0] + $probe + [$probes + 1] | [.[:-1], .[1:]] | transpose | map(.[1] - .[0]) | max / 20) as $silence
| ($after.published + $after.received + $after.copied) as $in
| ($after.drops | dropped_messages) as $dropped
| ($after.received - $before.received) as $seen
| ($run.sent + $probes) as $published
| ([$run.loss_by_reason | to_entries[] | select(.key | startswith("client.")).value] | add // 0) as $shed
| check($offered >= 2 * ([$capacity, $run.delivered_per_second] | max) and $run.delivered_per_second >= $capacity / 2;
    "load: \($offered) deliveries a second offered, \($capacity) possible, \($run.delivered_per_second | round) made"),
  check($late.mean <= $early.mean * 1.05 and $late.peak <= $early.peak * 1.05;
    "memory in KiB: \($early) in the second quarter, \($late) in the last"),
  check($class.command.loss_percent <= 5;
    "commands: \($class.command.delivered / $class.command.expected | percent)% of \($class.command.expected) arrived, p99 \($class.command.latency_us.p99 // 0 | . / 1000 | round) ms"),
  check($silence <= 1; "commands: the longest time without one was \($silence) s"),
  check($in == $after.sent + $dropped;
    "ledger: \($in) in, \($after.sent) sent, \($dropped) dropped"),
  # A flow's last messages can vanish unseen, and a client counts what it could not send.
  check($seen <= $published and $seen + $shed >= 0.99 * $published and $run.delivered <= $after.sent - $before.sent;
    "clients: \($published) published, \($shed) dropped by clients, \($seen) counted by the hub; it sent \($after.sent - $before.sent) and \($run.delivered) were delivered"),
  check(($after | tables) == ($before | tables);
    "tables: \($before | tables) before, \($after | tables) after")
