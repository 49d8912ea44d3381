//! The shards allocate nothing for a message once its flow is running.

use flowhub_test_support::forwarding::{BURST, COMMAND, FANOUT, FLEET, Forwarding, Load, RELIABLE};

/// More than one turn of the timer wheel, and two of each connection's sweeps.
const TURNS: usize = 250;

fn assert_no_allocations(subscribers_shard: usize) {
    let (fleet, fanout) = (Load { publishers: 20, ..FLEET }, Load { subscribers: 5, ..FANOUT });
    let [burst, reliable] = [BURST, RELIABLE].map(|load| Load { messages: 100, ..load });
    for load in [fleet, fanout, burst, reliable, COMMAND] {
        let mut hub = Forwarding::start(load, subscribers_shard);
        // The sweeps free what negotiation left behind.
        (0..3 * TURNS).for_each(|_| _ = hub.turn(&mut |work| work()));
        let mut allocations = 0;
        for _ in 0..TURNS {
            let delivered =
                hub.turn(&mut |work| allocations += allocation_counter::measure(work).count_total);
            assert_eq!(delivered, load.deliveries_per_turn(), "{}", load.name);
        }
        assert_eq!(allocations, 0, "{}", load.name);
    }
}

#[test]
fn forwarding_within_a_shard_allocates_nothing() {
    assert_no_allocations(0);
}

#[test]
fn forwarding_across_shards_allocates_nothing() {
    assert_no_allocations(1);
}

#[test]
fn the_counter_sees_an_allocation() {
    let counted = allocation_counter::measure(|| drop(std::hint::black_box(Box::new(0))));
    assert_eq!(counted.count_total, 1);
}
