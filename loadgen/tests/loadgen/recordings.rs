//! `--mcap`: robots that send what a recording holds.

use std::fs::File;
use std::path::Path;

use flowhub::{Class, Qos};
use flowhub_loadgen::plan::{Plan, Timing};
use flowhub_loadgen::scenario::recording;

use super::{Sandbox, number};

const MS: u64 = 1_000_000;

/// A topic, its channel's metadata, and the log time and size of each message.
type Topic<'a> = (&'a str, &'a [(&'a str, &'a str)], Vec<(u64, usize)>);

fn write(path: &Path, topics: &[Topic]) {
    let mut writer = mcap::Writer::new(File::create(path).unwrap()).unwrap();
    for (topic, metadata, messages) in topics {
        let metadata = metadata.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        let channel_id = writer.add_channel(0, topic, "cdr", &metadata.collect()).unwrap();
        for &(log_time, bytes) in messages {
            let header =
                mcap::records::MessageHeader { channel_id, sequence: 0, log_time, publish_time: 0 };
            writer.write_to_known_channel(&header, &vec![0; bytes]).unwrap();
        }
    }
    writer.finish().unwrap();
}

fn plan(topics: &[Topic]) -> Plan {
    let sandbox = Sandbox::new();
    write(&sandbox.path().join("r.mcap"), topics);
    recording::load(&[sandbox.path().join("r.mcap")]).unwrap().plan("", 1).unwrap()
}

/// The QoS, lap and messages of a flow, and the client that publishes it.
fn flow<'a>(plan: &'a Plan, name: &str) -> (Qos, i64, &'a [(i64, u32)], &'a str) {
    let mut all = plan
        .clients
        .iter()
        .flat_map(|client| client.publications.iter().map(move |it| (client, it)));
    let (client, found) = all.find(|(_, it)| it.name == name).unwrap();
    let Timing::Recorded(trace) = &found.timing else { panic!("{name} is not recorded") };
    (plan.kinds[usize::from(found.kind)].qos, trace.lap_nanos, &trace.messages, &client.name)
}

#[test]
fn a_recording_gives_each_robot_its_flows_sizes_timing_and_qos() {
    let (sensor, hub) =
        ([("offered_qos_profiles", "- reliability: 2")], [("flowhub.publisher", "hub")]);
    let plan = plan(&[
        ("/amr-7/front scan", &sensor, vec![(1000 * MS, 900), (1100 * MS, 4), (1400 * MS, 70_000)]),
        ("/amr-7/map", &[("latching", "1")], vec![(1250 * MS, 100)]),
        ("/amr-7/cmd_vel", &[], vec![(1300 * MS, 48)]),
        ("/amr-7/silent", &[], vec![]),
        ("/presence/amr-7", &hub, vec![(0, 50)]),
    ]);
    let (ms, scans) = (MS as i64, [(0, 900), (100_000_000, 16), (400_000_000, 70_000)]);
    assert_eq!(plan.publications().count(), 30);
    assert_eq!(
        flow(&plan, "/robot-3/front_scan"),
        (Qos::telemetry(), 600 * ms, &scans[..], "robot-3")
    );
    assert_eq!(
        flow(&plan, "/robot-3/map"),
        (Qos::reliable().latched(), 600 * ms, &[(250 * ms, 100)][..], "robot-3")
    );
    let (qos, _, _, sender) = flow(&plan, "/robot-3/cmd_vel");
    assert!(qos.class == Class::Command && sender.starts_with("operator-"), "{sender}");
}

#[test]
fn stray_log_times_neither_thin_the_load_nor_multiply_it() {
    let stray = plan(&[("a", &[], vec![(0, 20), (1_700_000_000_000 * MS, 20)])]);
    assert_eq!(flow(&stray, "/robot-1/a").1, 2000 * MS as i64);
    let burst = plan(&[("a", &[], (0..500).map(|time| (time, 20)).collect())]);
    assert_eq!(burst.planned_rate(), 10.0 * 500.0);
}

#[test]
fn run_and_capacity_take_a_recording() {
    let sandbox = Sandbox::new();
    let every = |step, bytes| Vec::from_iter((0..200).step_by(step).map(|time| (time * MS, bytes)));
    write(
        &sandbox.path().join("r.mcap"),
        &[("/pose", &[], every(10, 64)), ("/scan", &[], every(50, 5000))],
    );
    let run = sandbox.json("run --mcap r.mcap --robots 3 --duration 400ms --warm-up 100ms");
    assert_eq!((number(&run, "/flows/0/sent"), number(&run, "/flows/1/sent")), (120.0, 24.0));
    assert_eq!((number(&run, "/delivered"), number(&run, "/lost")), (144.0, 0.0));
    let search =
        "--robots 2 --max-robots 2 --trial 200ms --duration 200ms --warm-up 100ms --max-p99 60s";
    assert_eq!(number(&sandbox.json(&format!("capacity --mcap r.mcap {search}")), "/robots"), 2.0);

    sandbox.fails("run --mcap r.mcap --rate 5", 2, "cannot be used with");
    sandbox.fails("run quadruped --mcap r.mcap", 2, "cannot be used with");
    write(&sandbox.path().join("r.mcap"), &[("/pose", &[], vec![])]);
    sandbox.fails("run --mcap r.mcap", 1, "has no messages");
}
