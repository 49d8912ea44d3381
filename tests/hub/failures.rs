//! Processes that die, restart, shut down or share an identity.

use std::time::{Duration, Instant};

use flowhub::{
    Client, CloseCause, CommandReceiver, Drive, Error, Event, Farewell, Qos, Received, Role,
    StopReason,
};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, connect, eventually};
use serde_json::json;

use crate::{next_text, on_each_hub, wait_for_command};

/// The simulator checks the exact times. This leaves a loaded machine room, and is still less than
/// the 1.5 s of silence after which anything but the local deadline could give a `Stop`.
const STOP_WITHIN: Duration = Duration::from_millis(1200);

fn drive(hub: &HubProcess) -> (CommandReceiver, Process) {
    let commands = hub.client("amr-7", Role::Robot).commands("cmd_vel").unwrap();
    let commander = hub.spawn(&["pub", "/amr-7/cmd_vel", "go", "--repeat", "--rate", "50"]);
    wait_for_command(&commands);
    (commands, commander)
}

fn assert_stops(commands: &CommandReceiver) {
    let killed = Instant::now();
    while let Drive::Command(command) = commands.recv() {
        assert!(command.age <= Duration::from_millis(200));
    }
    assert!(killed.elapsed() < STOP_WITHIN, "{:?}", killed.elapsed());
    assert!(matches!(commands.recv(), Drive::Stop(StopReason::Deadline | StopReason::Paused)));
}

#[test]
fn f4_the_robot_stops_when_its_commander_dies() {
    on_each_hub(|hub| {
        let (commands, mut commander) = drive(&hub);
        commander.signal(Signal::KILL);
        assert_stops(&commands);
    });
}

#[test]
fn f4_the_robot_stops_when_the_hub_dies() {
    on_each_hub(|mut hub| {
        let (commands, _commander) = drive(&hub);
        hub.process.signal(Signal::KILL);
        assert_stops(&commands);
        eventually("the pause", || {
            matches!(commands.recv(), Drive::Stop(StopReason::Paused)).then_some(())
        });
    });
}

#[test]
fn f11_flows_and_services_return_after_the_hub_is_killed() {
    on_each_hub(|mut hub| {
        let (console, robot) = (connect(&hub.operator()), hub.client("amr-7", Role::Robot));
        let subscriber = console.subscribe("/*/log").unwrap();
        let publisher = robot.publisher("log", Qos::reliable()).unwrap();
        let service = robot.serve("echo").unwrap();
        publisher.publish("before").unwrap();
        assert_eq!(next_text(&subscriber), "before");

        hub.process.signal(Signal::KILL);
        hub.restart();
        let message = eventually("the flow", || {
            publisher.publish("after").unwrap();
            subscriber.recv_timeout(Duration::from_millis(50)).ok()
        });
        assert_eq!(message.payload, "after");
        assert_eq!(message.gaps, []);
        std::thread::scope(|scope| {
            scope.spawn(|| service.recv_timeout(PATIENCE).unwrap().reply(json!("back")).unwrap());
            assert_eq!(console.call("/amr-7/echo", json!({}), PATIENCE).unwrap(), "back");
        });
    });
}

#[test]
fn f11_clients_may_start_before_the_hub() {
    let mut hub = HubProcess::start(&[]);
    hub.process.signal(Signal::KILL);
    hub.process.finish();
    let robot = Client::start(&hub.state().enroll("amr-7", Role::Robot).unwrap()).unwrap();
    let publisher = robot.publisher("mode", Qos::reliable().latched()).unwrap();
    publisher.publish("docked").unwrap();
    let mut subscriber = hub.spawn(&["sub", "/amr-7/mode", "--count", "1"]);
    hub.restart();
    assert_eq!(subscriber.finish().success(), "docked\n");
}

#[test]
fn f13_of_two_robots_with_one_identity_one_publishes_and_the_other_is_told() {
    on_each_hub(|hub| {
        let subscriber = connect(&hub.operator()).subscribe("/amr-7/log").unwrap();
        let credential = hub.state().enroll("amr-7", Role::Robot).unwrap();
        let [first, second] =
            [(); 2].map(|()| connect(&credential).publisher("log", Qos::reliable()).unwrap());
        let error = eventually("the first's error", || first.status().error);
        assert!(error.to_string().contains("taken over by amr-7"), "{error}");
        for sequence in 1..=10 {
            let Err(Error::FlowClosed { close, .. }) = first.publish("first") else { panic!() };
            assert_eq!(close.cause, Some(CloseCause::TakenOver));
            second.publish("second").unwrap();
            let message = subscriber.recv_timeout(PATIENCE).unwrap();
            assert_eq!((&*message.payload, message.sequence), (&b"second"[..], sequence));
            std::thread::sleep(Duration::from_millis(70));
        }
    });
}

#[test]
fn sigterm_delivers_what_the_hub_holds_and_tells_clients() {
    on_each_hub(|mut hub| {
        let console = connect(&hub.operator());
        let subscriber = console.subscribe("/amr-7/map").unwrap();
        let publisher = hub.client("amr-7", Role::Robot).publisher("map", Qos::reliable()).unwrap();
        // More than the subscriber's credit, so the rest is in the hub when the signal comes.
        (0..12).for_each(|index| publisher.publish(vec![index; 100_000]).unwrap());
        publisher.flush(PATIENCE).unwrap();
        assert!(crate::read_stats(&console).queued > 0);

        hub.process.signal(Signal::TERM);
        eventually("the drain", || publisher.status().grant.is_none().then_some(()));
        for index in 0..12 {
            assert_eq!(subscriber.recv_timeout(PATIENCE).unwrap().payload, vec![index; 100_000]);
        }
        let close = eventually("the close", || match subscriber.try_next().unwrap()? {
            Received::Closed(_, close) => Some(close),
            _ => None,
        });
        assert_eq!(close.cause, Some(CloseCause::HubShutdown));
        let farewell = Event::Disconnected(Farewell::HubShutdown);
        eventually("the farewell", || console.try_next_event().filter(|event| *event == farewell));
        hub.process.finish().success();
    });
}

#[test]
fn a_command_outwaits_a_hub_that_is_shutting_down() {
    let mut hub = HubProcess::start(&[]);
    // A subscriber that reads nothing keeps the drain going.
    let subscriber = connect(&hub.operator()).subscribe("/amr-7/map").unwrap();
    let publisher = hub.client("amr-7", Role::Robot).publisher("map", Qos::reliable()).unwrap();
    (0..12).for_each(|_| publisher.publish(vec![0; 100_000]).unwrap());
    publisher.flush(PATIENCE).unwrap();
    hub.process.signal(Signal::TERM);
    eventually("the drain", || publisher.status().grant.is_none().then_some(()));
    let mut ping = hub.spawn(&["ping"]);
    hub.run(&["ping", "--wait", "500ms"]).fails_with(&["hub"]);
    drop(subscriber);
    hub.restart();
    ping.finish().success();
}
