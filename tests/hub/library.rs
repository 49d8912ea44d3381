//! The threaded library as an application uses it.

use std::time::Duration;

use flowhub::{
    Body, Client, CloseReason, Drive, Error, Event, Farewell, FlowState, GapReason, Qos, Received,
    RefusalCode, Role, StopReason, SubscribeOptions,
};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};
use flowhub_test_support::relay::{Faults, Relay};
use futures_lite::future::{block_on, poll_once, zip};
use serde_json::{Value, json};

use crate::{next_text, on_each_hub, patient_command, read_stats, via, wait_for_command};

#[test]
fn every_subscriber_gets_every_robots_messages_in_order() {
    on_each_hub(|hub| {
        let consoles = ["left", "right"].map(|name| hub.client(name, Role::Observer));
        let subscribers = consoles.each_ref().map(|console| console.subscribe("/*/log").unwrap());
        let robots = ["amr-0", "amr-1", "amr-2"].map(|name| hub.client(name, Role::Robot));
        // From empty, past the largest single frame, to several fragments.
        let payload =
            |robot: usize, index: usize| vec![(robot + index) as u8; index * index % 4001];
        for (number, robot) in robots.iter().enumerate() {
            let publisher = robot.publisher("log", Qos::reliable()).unwrap();
            (0..200).for_each(|index| publisher.publish(payload(number, index)).unwrap());
        }
        for subscriber in &subscribers {
            let mut counts = [0; 3];
            for _ in 0..600 {
                let message = subscriber.recv_timeout(PATIENCE).unwrap();
                let robot: usize = message.flow.publisher["amr-".len()..].parse().unwrap();
                assert_eq!(*message.flow.name, format!("/amr-{robot}/log"));
                assert_eq!(message.payload, payload(robot, counts[robot]));
                counts[robot] += 1;
                assert_eq!((message.sequence, message.gaps), (counts[robot] as u64, vec![]));
            }
        }
        let stats = read_stats(&consoles[0]);
        let flowhub::Ledger { received, copied, sent, .. } = stats.ledger;
        assert_eq!((received, copied, sent, stats.queued), (600, 600, 1200, 0));
        let used = stats.shards.iter().filter(|shard| shard.sizes.connections > 0).count();
        assert_eq!(used, stats.shards.len().min(5));
    });
}

#[test]
fn async_calls_work_on_tokio_and_on_a_bare_executor() {
    async fn converse(hub: &HubProcess, name: &str) {
        let robot = Client::start(&hub.state().enroll(name, Role::Robot).unwrap()).unwrap();
        robot.wait_connected_async(PATIENCE).await.unwrap();
        let console = Client::connect_async(&hub.operator()).await.unwrap();
        let subscriber = console.subscribe_async(&format!("/{name}/pose")).await.unwrap();
        let publisher =
            robot.publisher_async("pose", Qos::telemetry().ttl(PATIENCE)).await.unwrap();
        // A receive that is abandoned takes nothing with it.
        assert!(poll_once(subscriber.recv_async()).await.is_none());
        let (message, sent) = zip(subscriber.recv_async(), publisher.publish_async("here")).await;
        sent.unwrap();
        assert_eq!(message.unwrap().payload, "here");

        let service = robot.serve_async("echo").await.unwrap();
        let serve = async {
            let request = service.recv_async().await.unwrap();
            let result = json!([&*request.caller, request.params]);
            request.reply(result).unwrap();
        };
        let operation = format!("/{name}/echo");
        let (result, ()) = zip(console.call_async(&operation, json!(7), PATIENCE), serve).await;
        assert_eq!(result.unwrap(), json!(["operator", 7]));
        robot.close_async().await.unwrap();
    }
    on_each_hub(|hub| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime
            .block_on(async { tokio::time::timeout(PATIENCE, converse(&hub, "a")).await })
            .unwrap();
        block_on(converse(&hub, "b"));
    });
}

#[test]
fn dropping_handles_delivers_what_was_published_and_frees_the_hubs_state() {
    on_each_hub(|hub| {
        let watcher = connect(&hub.operator());
        let baseline = read_stats(&watcher).sizes;
        let subscriber = hub.client("console", Role::Operator).subscribe("/amr-7/log").unwrap();
        let robot = hub.client("amr-7", Role::Robot);
        let service = robot.serve("reset").unwrap();
        let publisher = robot.publisher("log", Qos::reliable()).unwrap();
        // The handles keep the connection.
        drop(robot);
        (0..500).for_each(|index| publisher.publish(index.to_string()).unwrap());
        drop((publisher, service));

        let next = || subscriber.next_timeout(PATIENCE).unwrap();
        assert!(matches!(next(), Received::Opened(_)));
        (0..500).for_each(|index| assert_eq!(next_text(&subscriber), index.to_string()));
        let Received::Closed(_, close) = next() else { panic!("the close comes last") };
        assert_eq!(
            (close.reason, close.final_sequence),
            (CloseReason::PublisherStopped, Some(500))
        );
        drop(subscriber);
        eventually("the baseline", || (read_stats(&watcher).sizes == baseline).then_some(()));
    });
}

#[test]
fn closing_ends_the_calls_that_wait() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    let subscriber = client.subscribe("quiet").unwrap();
    let other = client.subscribe("quiet").unwrap();
    let service = client.serve("idle").unwrap();
    let commands = client.commands("cmd_vel").unwrap();
    let publisher = client.publisher("out", Qos::reliable()).unwrap();
    assert!(matches!(subscriber.recv_timeout(Duration::from_millis(20)), Err(Error::Timeout)));
    std::thread::scope(|scope| {
        let waits = [
            scope.spawn(|| subscriber.recv_timeout(PATIENCE).err()),
            scope.spawn(|| service.recv_timeout(PATIENCE).err()),
        ];
        let last = scope.spawn(|| other.recv_timeout(PATIENCE).err());
        std::thread::sleep(Duration::from_millis(50));
        subscriber.close();
        service.close();
        waits.into_iter().for_each(|wait| assert!(matches!(wait.join(), Ok(Some(Error::Closed)))));
        assert!(!last.is_finished());
        client.close().unwrap();
        assert!(matches!(last.join(), Ok(Some(Error::Closed))));
    });
    assert!(matches!(publisher.publish("late"), Err(Error::Closed)));
    assert_eq!(publisher.status().state, FlowState::Closed);
    assert!(matches!(client.subscribe("more"), Err(Error::Closed)));
    // A control loop outlives its client, and is told to stop again and again.
    (0..2).for_each(|_| assert!(matches!(commands.recv(), Drive::Stop(_))));
    client.close().unwrap();
}

#[test]
fn closing_waits_for_a_connection_that_reliable_messages_still_need() {
    let hub = HubProcess::start(&[]);
    let subscriber = connect(&hub.operator()).subscribe("/amr-7/log").unwrap();
    let relay = Relay::start(hub.address, Faults::BLACKOUT, 0);
    let credential = hub.state().enroll("amr-7", Role::Robot).unwrap();
    let robot = Client::start(&via(credential, relay.address)).unwrap();
    robot.publisher("log", Qos::reliable()).unwrap().publish("last words").unwrap();
    eventually("the first hello", || (relay.to_hub().lost > 0).then_some(()));
    relay.set_faults(Faults::NONE);
    robot.close().unwrap();
    assert_eq!(next_text(&subscriber), "last words");
}

#[test]
fn closing_reports_reliable_messages_that_may_not_have_arrived() {
    let mut hub = HubProcess::start(&[]);
    let relay = Relay::start(hub.address, Faults::BLACKOUT, 0);
    let credential = via(hub.state().enroll("amr-7", Role::Robot).unwrap(), relay.address);
    let refused = Client::start(&credential).unwrap();
    refused.publisher("/amr-8/log", Qos::reliable()).unwrap().publish("not ours").unwrap();
    let offline = Client::start(&credential).unwrap();
    offline.publisher("pose", Qos::telemetry()).unwrap().publish("promised to no one").unwrap();
    offline.close().unwrap();
    relay.set_faults(Faults::NONE);
    assert_eq!(refused.close().unwrap_err().code(), Some(RefusalCode::Forbidden));

    let robot = connect(&credential);
    let publisher = robot.publisher("log", Qos::reliable()).unwrap();
    publisher.publish("confirmed").unwrap();
    publisher.flush(PATIENCE).unwrap();
    hub.process.signal(Signal::KILL);
    hub.process.finish();
    publisher.publish("in doubt").unwrap();
    drop(publisher);
    hub.restart();
    let replaced = Event::Disconnected(Farewell::Replaced);
    eventually("the new hub", || robot.try_next_event().filter(|event| *event == replaced));
    robot.close().unwrap();
    assert_eq!(robot.ledger().sent, 3, "the message in doubt is sent again");
}

#[test]
fn f2_the_ttl_runs_while_a_publish_call_waits_for_its_rate() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    let subscriber = client.subscribe("slow").unwrap();
    let qos = Qos::reliable().ttl(Duration::from_millis(200)).max_rate(1.0).burst(1);
    let publisher = client.publisher("slow", qos).unwrap();
    ["at once", "a second later"].iter().for_each(|text| publisher.publish(text).unwrap());
    publisher.close();
    let events = std::iter::repeat_with(|| subscriber.next_timeout(PATIENCE).unwrap());
    let last = events.take_while(|event| !matches!(event, Received::Closed(..))).last();
    assert!(matches!(&last, Some(Received::Gap(gap)) if gap.reason == GapReason::Expired));
}

#[test]
fn an_operation_carries_json_unchanged_or_says_at_once_why_not() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    let service = client.serve("echo").unwrap();
    let nested = |levels| (0..levels).fold(json!(0), |inner, _| json!([inner]));
    let call = |params| client.call("echo", params, PATIENCE);
    assert_eq!(call(nested(101)).unwrap_err().code(), Some(RefusalCode::Invalid));
    assert!(matches!(call("x".repeat(16 << 20).into()), Err(Error::TooLarge { .. })));
    let floats = Value::from_iter((1..1000).map(|step| f64::from(step).sin()));
    for params in
        [floats, nested(100), json!([u64::MAX, i64::MIN, "é\u{0}", "x".repeat(1_000_000)])]
    {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let request = service.recv_timeout(PATIENCE).unwrap();
                let result = request.params.clone();
                request.reply(result).unwrap();
            });
            assert!(call(params.clone()).unwrap() == params);
        });
    }

    let relay = Relay::start(hub.address, Faults::BLACKOUT, 0);
    let offline = Client::start(&via(hub.operator(), relay.address)).unwrap();
    let error = offline.call("echo", Value::Null, Duration::from_millis(10)).unwrap_err();
    assert!(error.to_string().contains("did not run"), "{error}");
}

#[test]
fn an_operation_carries_bytes_either_way() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    let service = client.serve("map").unwrap();
    let map = Vec::from_iter((0..=250).cycle().take(16 << 20));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let next = || service.recv_timeout(PATIENCE).unwrap();
            let request = next();
            assert!(request.params.is_null() && request.bytes.as_deref() == Some(&map[..]));
            request.reply(json!("stored")).unwrap();
            (0..2).for_each(|_| next().reply_with(&map[..]).unwrap());
        });
        assert_eq!(client.call_with("map", &map[..], PATIENCE).unwrap(), json!("stored").into());
        assert!(client.call_with("map", json!(1), PATIENCE).unwrap() == Body::from(&map[..]));
        let error = client.call("map", json!(1), PATIENCE).unwrap_err();
        assert!(error.code() == Some(RefusalCode::Failed) && error.to_string().contains("bytes"));
    });
    let too_large = client.call_with("map", vec![0; (16 << 20) + 1], PATIENCE);
    assert!(matches!(too_large, Err(Error::TooLarge { .. })));
}

#[test]
fn a_hub_can_be_named_by_its_host() {
    let hub = HubProcess::start(&[]);
    let mut credential = hub.operator();
    credential.hubs = vec![format!("localhost:{}", hub.address.port())];
    assert_eq!(connect(&credential).link().unwrap().path.remote, hub.address);
}

#[test]
fn a_subscriber_that_does_not_read_pushes_back_and_loses_nothing() {
    on_each_hub(|hub| {
        let subscriber = connect(&hub.operator()).subscribe("/amr-7/map").unwrap();
        let publisher = hub.client("amr-7", Role::Robot).publisher("map", Qos::reliable()).unwrap();
        let tile = |index: u64| vec![index as u8; 100_000];
        let refused = |&index: &u64| match publisher
            .publish_timeout(tile(index), Duration::from_millis(300))
        {
            Err(Error::Timeout) => true,
            result => result.map(|()| false).unwrap(),
        };
        let accepted = (0..800).find(refused).expect("80 MB is more than the queues hold");
        for index in 0..accepted {
            assert_eq!(subscriber.recv_timeout(PATIENCE).unwrap().payload, tile(index));
        }
        publisher.flush(PATIENCE).unwrap();
        publisher.try_publish("end").unwrap();
        assert_eq!(next_text(&subscriber), "end");
    });
}

#[test]
fn a_failed_call_says_how_it_failed() {
    let hub = HubProcess::start(&[]);
    let (console, robot) = (connect(&hub.operator()), hub.client("amr-7", Role::Robot));
    let call = |timeout| console.call("/amr-7/dock", Value::Null, timeout).unwrap_err();
    assert_eq!(call(PATIENCE).code(), Some(RefusalCode::NoSuchOperation));
    let service = robot.serve("dock").unwrap();
    assert_eq!(call(Duration::from_millis(50)).code(), Some(RefusalCode::Timeout));
    assert!(service.try_recv().unwrap().is_none(), "an expired request never runs");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let next = || service.recv_timeout(PATIENCE).unwrap();
            next().fail("the dock is taken");
            drop(next());
            let _unanswered = next();
            robot.close().unwrap();
        });
        let failed = call(PATIENCE);
        assert_eq!(failed.code(), Some(RefusalCode::Failed));
        assert_eq!(failed.to_string(), "the dock is taken");
        assert_eq!(call(PATIENCE).code(), Some(RefusalCode::Failed));
        assert_eq!(call(PATIENCE).code(), Some(RefusalCode::TargetGone));
    });
}

#[test]
fn mistakes_fail_at_the_call() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    for name in ["", "/a//b", "/a/*", "/a b"] {
        let error = client.publisher(name, Qos::reliable()).err().unwrap();
        assert_eq!(error.code(), Some(RefusalCode::Invalid), "{name:?}");
    }
    let absent = client.subscribe_with("pose", SubscribeOptions::new().must_exist());
    assert_eq!(absent.err().unwrap().code(), Some(RefusalCode::NoSuchFlow));
    let publisher = client.publisher("pose", Qos::telemetry().max_message_bytes(8)).unwrap();
    assert!(matches!(publisher.publish([0; 9]), Err(Error::TooLarge { bytes: 9, limit: 8 })));
    let reliable = client.subscribe_with("pose", SubscribeOptions::new().reliable()).unwrap();
    let refused = reliable.recv_timeout(PATIENCE).unwrap_err();
    assert_eq!(refused.code(), Some(RefusalCode::QosNotAcceptable));
}

#[test]
fn a_take_stops_the_robot_before_the_new_commander_drives() {
    on_each_hub(|hub| {
        let commands = hub.client("amr-7", Role::Robot).commands("arm").unwrap();
        let first = hub.client("first", Role::Operator).publisher("/amr-7/arm", patient_command());
        first.as_ref().unwrap().publish("up").unwrap();
        assert_eq!(&*wait_for_command(&commands).flow.publisher, "first");
        let take = flowhub::PublishOptions::new(patient_command()).take();
        let second = hub.client("second", Role::Operator).publisher("/amr-7/arm", take).unwrap();
        second.publish("down").unwrap();
        assert!(matches!(commands.recv(), Drive::Stop(StopReason::TakenOver)));
        let command = wait_for_command(&commands);
        assert_eq!((&*command.flow.publisher, &*command.payload), ("second", &b"down"[..]));
    });
}

#[test]
fn a_client_takes_many_windows_of_requests_and_results() {
    let hub = HubProcess::start(&[]);
    let (robot, operator) = (hub.client("amr-7", Role::Robot), connect(&hub.operator()));
    let service = robot.serve("echo").unwrap();
    std::thread::spawn(move || {
        while let Ok(request) = service.recv() {
            let params = request.params.clone();
            _ = request.reply(params);
        }
    });
    let text = json!("x".repeat(300_000));
    for _ in 0..12 {
        assert!(operator.call("/amr-7/echo", text.clone(), PATIENCE).unwrap() == text);
    }
}

#[test]
fn a_shared_payload_is_held_until_the_hub_has_it_and_then_let_go() {
    let mut hub = HubProcess::start(&[]);
    let (robot, console) = (hub.client("amr", Role::Robot), hub.client("desk", Role::Observer));
    let subscriber = console.subscribe("/amr/map").unwrap();
    let publisher = robot.publisher("map", Qos::reliable()).unwrap();
    let map = bytes::Bytes::from_iter((0..3_000_000).map(|index| (index % 251) as u8));
    hub.process.signal(Signal::STOP);
    publisher.publish_shared(map.clone()).unwrap();
    assert!(!map.is_unique());
    hub.process.signal(Signal::CONT);
    publisher.publish_shared(vec![7]).unwrap();
    assert!(subscriber.recv_timeout(PATIENCE).unwrap().payload == map);
    assert_eq!(subscriber.recv_timeout(PATIENCE).unwrap().payload, [7][..]);
    publisher.flush(PATIENCE).unwrap();
    assert!(map.is_unique());
}

#[test]
fn many_messages_go_in_one_call() {
    on_each_hub(|hub| {
        let (robot, console) = (hub.client("amr", Role::Robot), hub.client("desk", Role::Observer));
        let subscriber = console.subscribe("/amr/log").unwrap();
        let publisher = robot.publisher("log", Qos::reliable().max_message_bytes(5000)).unwrap();
        let refused = publisher.publish_many(&[vec![1], vec![2; 5001]]);
        assert!(matches!(refused, Err(Error::TooLarge { bytes: 5001, .. })));

        // More than the queues on the way hold, so the publisher has to wait.
        let length = |index: usize| if index.is_multiple_of(97) { 5000 } else { index % 300 };
        let payloads = Vec::from_iter((0..40_000).map(|index| vec![index as u8; length(index)]));
        std::thread::scope(|scope| {
            scope.spawn(|| publisher.publish_many(&payloads).unwrap());
            let (mut batch, mut taken) = (flowhub::Batch::new(777), 0);
            while taken < payloads.len() {
                subscriber.recv_many_timeout(&mut batch, PATIENCE).unwrap();
                assert!((1..=777).contains(&batch.len()) && batch.gaps().is_empty());
                for message in batch.iter() {
                    assert_eq!(
                        (message.sequence, &*message.payload),
                        (taken as u64 + 1, &*payloads[taken])
                    );
                    taken += 1;
                }
            }
            subscriber.try_recv_many(&mut batch).unwrap();
            assert!(batch.is_empty());
        });
    });
}
