//! Flows of one stream whose offers and ends come in an order that a hub rarely gives.

use std::time::Duration;

use super::feeds::OfferedIn;
use super::{Subscription, Subscriptions};
use crate::client::core::connection::{Connection, Handle};
use crate::client::types::{Received, SubscribeOptions};
use crate::flow::{HubClock, Payload, Run};
use crate::net::Route;
use crate::session::keys::Secrets;
use crate::session::{Session, Setup};
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose, FlowOffer};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{ChannelId, Codec, FlowId};
use crate::wire::hello::Cipher;
use crate::wire::position::Start;
use crate::wire::qos::Qos;

struct Reader {
    subscriptions: Subscriptions,
    connection: Connection,
    handle: Handle,
    now: Time,
}

/// Each flow is known by its generation.
fn flow(generation: u32) -> FlowId {
    FlowId { channel: ChannelId::to_client(0, generation), epoch: 1 }
}

impl Reader {
    fn new() -> Reader {
        let (now, key) = (Time::default(), [0; 32]);
        let setup = Setup {
            id: ConnectionId(1),
            route: Route::Udp(std::net::SocketAddr::from(([127, 0, 0, 1], 1)).into()),
            secrets: &Secrets {
                cipher: Cipher::Aes256Gcm,
                rekey_bits: 22,
                sending: key,
                receiving: key,
            },
            timers: Default::default(),
            features: Default::default(),
            hub_clock: Some(HubClock::OWN),
        };
        let (mut subscriptions, mut connection) = (Subscriptions::default(), Connection::default());
        connection.session = Some(Session::new(now, setup).into());
        subscriptions.resuming.handle_connected(now, &mut connection);
        let new = Subscription::new("/map".into(), SubscribeOptions::new()).unwrap();
        let handle = subscriptions.add(now, new, &mut connection).unwrap();
        Reader { subscriptions, connection, handle, now }
    }

    fn offer(&mut self, generation: u32, position: u64) {
        let offer = FlowOffer {
            generation: generation.into(),
            start: Some(Start { stream: 7, position, fresh_from: 0 }),
            ..FlowOffer::new("/map".into(), Qos::reliable(), Codec::Binary)
        };
        let (id, offered_in) = (flow(generation), OfferedIn::SubscribeResponse);
        let Reader { subscriptions, connection, handle, now } = self;
        subscriptions.handle_offer(*now, *handle, id, offer, offered_in, connection);
    }

    /// A hub sends only on a flow that has been accepted. Each message holds its position.
    fn send(&mut self, generation: u32, positions: std::ops::RangeInclusive<u8>) {
        let Reader { subscriptions, connection, now, .. } = self;
        let index = subscriptions.feeds.find(flow(generation)).unwrap();
        if subscriptions.feeds.all[index].place.is_some() {
            for (sequence, position) in (1..).zip(positions) {
                let run = Run::of_one(*now, Payload::Shared(vec![position].into()));
                subscriptions.handle_run(*now, flow(generation), sequence, &run, connection);
            }
        }
    }

    fn end(&mut self, generation: u32, is_cut: bool) {
        let close = match is_cut {
            true => {
                FlowClose::new(CloseReason::SessionDegraded).because(CloseCause::ConnectionLost)
            }
            false => FlowClose::new(CloseReason::PublisherStopped),
        };
        self.now = self.now + Duration::from_millis(10);
        self.subscriptions.end_feed(self.now, flow(generation), close, &mut self.connection);
    }

    /// The messages, and how many gaps, once every wait has run out.
    fn outcome(mut self) -> (Vec<u8>, usize) {
        let Reader { subscriptions, connection, handle, now } = &mut self;
        let (now, mut outcome) = (*now + Duration::from_secs(3600), (Vec::new(), 0));
        subscriptions.update_feeds(now, connection);
        while let Some(received) =
            subscriptions.take(now, *handle, 1, |view| view.run.bytes[0], connection)
        {
            match received {
                Received::Message(position) => outcome.0.push(position),
                Received::Gap(_) => outcome.1 += 1,
                _ => {}
            }
        }
        outcome
    }
}

#[test]
fn an_earlier_flow_that_is_offered_late_repeats_nothing_and_leaves_one_cut() {
    let mut reader = Reader::new();
    reader.offer(2, 1);
    reader.send(2, 1..=4);
    reader.offer(1, 1);
    reader.send(1, 1..=2);
    reader.end(2, true);
    reader.send(1, 1..=2);
    reader.end(1, true);
    assert_eq!(reader.outcome(), (vec![1, 2, 3, 4], 1));
}

#[test]
fn a_flow_that_ends_before_its_turn_does_not_move_the_stream_on() {
    let mut reader = Reader::new();
    reader.offer(1, 1);
    reader.offer(2, 5);
    reader.send(1, 1..=2);
    reader.end(2, false);
    reader.end(1, true);
    reader.offer(3, 2);
    reader.send(3, 2..=4);
    reader.now = reader.now + Duration::from_secs(3600);
    reader.end(3, false);
    assert_eq!(reader.outcome(), (vec![1, 2, 3, 4], 0));
}
