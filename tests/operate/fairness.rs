//! One client's flood of requests delays only that client.

use flowhub::hub::lanes::Lanes;
use flowhub::{Error, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE};
use serde_json::json;

#[test]
fn lanes_take_turns_and_each_keeps_its_order() {
    let mut lanes = Lanes::default();
    (0..1000).for_each(|number| lanes.push("flood", number));
    lanes.push("quiet", -1);
    lanes.push("quiet", -2);
    assert_eq!([(); 5].map(|()| lanes.pop().unwrap()), [0, -1, 1, -2, 2]);
    lanes.push("quiet", -3);
    assert_eq!([(); 2].map(|()| lanes.pop().unwrap()), [3, -3]);
    assert!(std::iter::from_fn(|| lanes.pop()).eq(4..1000));
    assert!(lanes.is_empty());
}

#[test]
fn requests_that_pile_up_are_all_answered_and_so_are_those_of_others() {
    let hub = HubProcess::start(&[]);
    let (flood, quiet) = (hub.client("flood", Role::Robot), hub.client("quiet", Role::Robot));
    // Each of these outlasts a turn of the control thread.
    let costly = json!(vec![0; 50_000]);
    std::thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| {
                let outcome = flood.call("/hub/stats", costly.clone(), PATIENCE);
                assert!(matches!(outcome, Err(Error::Refused(_))), "{outcome:?}");
            });
        }
        for number in 0..20 {
            quiet.subscribe(&format!("flow{number}")).unwrap();
        }
    });
    flood.close().unwrap();
}
