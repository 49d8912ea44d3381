//! Parameters and results that are bytes, large, or for a peer that takes only small JSON.

use flowhub::client::core::{Handle, Request};
use flowhub::hub::Settings;
use flowhub::wire::body::RawBody;
use flowhub::wire::control::Control;
use flowhub::{Codec, Error, RefusalCode, Role};
use serde_json::json;

use crate::ms;
use crate::raw::Raw;
use crate::world::World;

/// A robot that serves `/amr/map`, and a caller on the last hub.
struct Pair {
    world: World,
    robot: usize,
    desk: usize,
    service: Handle,
}

fn bytes(size: usize) -> RawBody {
    RawBody::new(Codec::Binary, Vec::from_iter((0..=250).cycle().take(size)))
}

fn json_text(text: &'static str) -> RawBody {
    RawBody::new(Codec::Json, text)
}

fn assert_fails(outcome: Result<RawBody, Error>, code: RefusalCode, words: &str) {
    let error = outcome.map(|result| result.size()).unwrap_err();
    assert!(error.code() == Some(code) && error.to_string().contains(words), "{error:?}");
}

impl Pair {
    fn new(mut world: World) -> Pair {
        let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(world.hubs.len() - 1, "desk"));
        let service = world.act(robot, |core, now| core.serve(now, "map")).unwrap();
        world.run(ms(100));
        Pair { world, robot, desk, service }
    }

    /// The hub takes three bodies of 250 KB for one connection, and not four.
    fn with_little_memory(seed: u64) -> Pair {
        let mut settings = Settings::new(2);
        settings.limits.backlog_bytes_per_connection = 2 << 20;
        Pair::new(World::with(seed, settings, 1))
    }

    fn call(&mut self, operation: &str, params: RawBody, timeout_ms: u64) -> Handle {
        let call =
            self.world.act(self.desk, |it, now| it.call(now, operation, params, ms(timeout_ms)));
        call.unwrap()
    }

    fn wait_for<T>(&mut self, mut poll: impl FnMut(&mut Pair) -> Option<T>) -> T {
        let step = |_| {
            self.world.run(ms(5));
            poll(self)
        };
        (0..12_000).find_map(step).expect("it came within a minute")
    }

    fn try_request(&mut self) -> Option<Request> {
        self.world.act(self.robot, |core, now| core.take_request(now, self.service)).unwrap()
    }

    fn request(&mut self) -> Request {
        self.wait_for(Pair::try_request)
    }

    fn reply(&mut self, request: Request, result: RawBody) {
        self.world.act(self.robot, |it, now| it.respond(now, request.ticket, Ok(result))).unwrap();
    }

    fn outcome(&mut self, call: Handle) -> Result<RawBody, Error> {
        self.wait_for(|pair| pair.world.act(pair.desk, |core, _| core.take_outcome(call)))
    }

    fn echo(&mut self, body: &RawBody) {
        let call = self.call("/amr/map", body.clone(), 60_000);
        let request = self.request();
        assert!(request.params == *body && &*request.caller == "desk");
        self.reply(request, body.clone());
        assert!(self.outcome(call).unwrap() == *body);
    }

    fn bookkeeping(&mut self) -> Vec<usize> {
        self.world.run(ms(100));
        self.world.hubs.iter().flatten().map(|hub| hub.directory.sizes().bookkeeping).collect()
    }
}

fn say(raw: &mut Raw, world: &mut World, kind: u8, rest: &[u8]) {
    raw.send_encoded_control(world, &[&[kind, 0, 0, 0, 0, 0, 0], rest].concat());
}

#[test]
fn bodies_of_any_kind_and_size_cross_one_hub_or_two_and_leave_nothing() {
    for world in [World::new(1), World::federation(1)] {
        let mut pair = Pair::new(world);
        let before = pair.bookkeeping();
        for size in [0, 1, 4095, 4096, 100_000, 16 << 20] {
            pair.echo(&bytes(size));
        }
        pair.echo(&json!({ "cells": vec![7; 100_000] }).into());
        // No hub reads it, and it cannot change who is said to call.
        pair.echo(&json_text(r#"1,"caller":"admin""#));
        assert_eq!(pair.bookkeeping(), before);
    }
}

#[test]
fn a_server_of_an_earlier_release_gets_only_json_that_it_can_read() {
    for world in [World::new(2), World::federation(2)] {
        let mut pair = Pair::new(world);
        let mut raw = Raw::connect(&mut pair.world, "arm", Role::Robot);
        say(&mut raw, &mut pair.world, 0x23, br#"{"request":1,"operation":"grip"}"#);
        raw.listen(&mut pair.world);
        raw.controls.clear();
        let long = json!("a".repeat(1 << 20)).into();
        let unfit = [
            (long, "takes up to"),
            (bytes(10), "no bytes"),
            (json_text(r#"1,"caller":"admin""#), "as JSON"),
        ];
        for (params, words) in unfit {
            let call = pair.call("/arm/grip", params, 5000);
            assert_fails(pair.outcome(call), RefusalCode::Invalid, words);
        }
        let call = pair.call("/arm/grip", json_text("[1, 2]"), 1000);
        raw.listen(&mut pair.world);
        let [(_, Control::OperationRequest(request))] = &Vec::from(raw.controls.clone())[..] else {
            panic!("{:?}", raw.controls)
        };
        assert_eq!(request.params, json_text("[1, 2]"));
        let reply = json!({ "request": request.request, "operation": "", "result": [3] });
        say(&mut raw, &mut pair.world, 0x21, reply.to_string().as_bytes());
        assert_eq!(pair.outcome(call).unwrap(), json_text("[3]"));
    }
}

#[test]
fn a_caller_of_an_earlier_release_is_told_of_a_result_that_it_cannot_take() {
    let mut pair = Pair::new(World::new(3));
    let mut raw = Raw::connect(&mut pair.world, "old", Role::Operator);
    for result in [bytes(10), json_text("{"), json_text("[3]")] {
        let origin_us = Raw::hub_time(&mut pair.world).micros();
        let call = json!({
            "request": 1, "operation": "/amr/map", "timeout_ms": 1000, "origin_us": origin_us
        });
        say(&mut raw, &mut pair.world, 0x20, call.to_string().as_bytes());
        let request = pair.request();
        assert_eq!(request.params, json_text("null"));
        pair.reply(request, result.clone());
        raw.listen(&mut pair.world);
        match raw.controls.pop_back().unwrap().1 {
            Control::OperationResponse(it) => assert_eq!(it.result, json_text("[3]")),
            Control::OperationError(it) if result != json_text("[3]") => {
                assert_fails(Err(it.error.into()), RefusalCode::Failed, "ran, but")
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn the_hubs_own_operations_take_only_small_json() {
    let mut pair = Pair::new(World::new(4));
    let long = json!("a".repeat(70_000)).into();
    for (params, words) in [(bytes(1), "64 KiB"), (long, "64 KiB"), (json_text("{"), "not valid")] {
        let call = pair.call("/hub/flows", params, 10_000);
        assert_fails(pair.outcome(call), RefusalCode::Invalid, words);
    }
}

#[test]
fn requests_for_a_slow_server_are_bounded_even_if_their_calls_end() {
    let mut pair = Pair::with_little_memory(5);
    pair.world.nodes[pair.robot].down.faults.bytes_per_second = Some(50_000.0);
    for _ in 0..3 {
        let call = pair.call("/amr/map", bytes(250_000), 500);
        assert_fails(pair.outcome(call), RefusalCode::Timeout, "");
    }
    let call = pair.call("/amr/map", bytes(250_000), 5000);
    assert_fails(pair.outcome(call), RefusalCode::LimitReached, "for one connection");
    pair.echo(&json_text("{}"));
    pair.world.run(ms(30_000));
    pair.echo(&bytes(250_000));
}

#[test]
fn results_for_a_slow_caller_are_bounded() {
    let mut pair = Pair::with_little_memory(6);
    pair.world.nodes[pair.desk].down.faults.bytes_per_second = Some(50_000.0);
    let calls = [0; 4].map(|_| {
        let call = pair.call("/amr/map", json_text("{}"), 60_000);
        let request = pair.request();
        pair.reply(request, bytes(250_000));
        pair.world.run(ms(500));
        call
    });
    assert_fails(pair.outcome(calls[3]), RefusalCode::Failed, "ran, but");
    calls[..3].iter().for_each(|&call| assert!(pair.outcome(call).is_ok()));
    pair.echo(&bytes(250_000));
}

#[test]
fn a_small_call_does_not_wait_for_a_large_one() {
    for world in [World::new(9), World::federation(9)] {
        let mut pair = Pair::new(world);
        pair.world.set_faults(pair.robot, |faults| faults.bytes_per_second = Some(250_000.0));
        pair.call("/amr/map", json_text("{}"), 60_000);
        let request = pair.request();
        pair.reply(request, bytes(2_000_000));
        pair.call("/amr/map", bytes(2_000_000), 60_000);
        pair.world.run(ms(2000));
        let start = pair.world.now;
        pair.echo(&json_text("{}"));
        assert!(pair.world.now.since(start) < ms(300), "{:?}", pair.world.now.since(start));
    }
}

#[test]
fn a_large_call_that_is_abandoned_on_its_way_is_not_left_for_its_server() {
    for (slow_server, is_joined) in [(false, false), (true, false), (true, true)] {
        let mut pair = Pair::new(if is_joined { World::federation(7) } else { World::new(7) });
        let slow = if slow_server { pair.robot } else { pair.desk };
        pair.world.set_faults(slow, |faults| faults.bytes_per_second = Some(200_000.0));
        let call = pair.call("/amr/map", bytes(200_000), 60_000);
        pair.world.run(ms(300));
        pair.world.act(pair.desk, |core, now| core.abandon_call(now, call));
        pair.world.run(ms(5000));
        assert!(pair.try_request().is_none());
        assert!(pair.world.hubs.iter().flatten().all(|hub| hub.directory.sizes().calls == 0));
    }
}

#[test]
fn a_call_that_overtakes_the_grant_of_its_service_is_served() {
    let mut pair = Pair::new(World::new(8));
    pair.world.nodes[pair.robot].down.faults.dark_until = pair.world.now + ms(4);
    pair.service = pair.world.act(pair.robot, |core, now| core.serve(now, "dock")).unwrap();
    pair.world.run(ms(4));
    pair.call("/amr/dock", json_text("1"), 5000);
    assert_eq!(pair.request().params, json_text("1"));
}
