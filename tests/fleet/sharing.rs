//! Identities and revocations in the bucket.

use std::time::Duration;

use async_nats::jetstream::{self, kv};
use bytes::Bytes;
use flowhub::registry::StateDir;
use flowhub::{Client, Credential, RefusalCode, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};
use futures_util::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;

use crate::nats::Nats;
use crate::{Fleet, await_status};

/// Someone with access to the test's NATS, and no hub key.
pub struct Visitor {
    client: async_nats::Client,
    runtime: Runtime,
}

impl Visitor {
    pub fn new(nats: &Nats) -> Visitor {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Visitor { client: runtime.block_on(async_nats::connect(nats.url(0))).unwrap(), runtime }
    }

    /// All that the bucket holds.
    pub fn values(&self) -> Vec<Bytes> {
        let bucket = self.bucket();
        self.runtime.block_on(async {
            let keys: Vec<_> = bucket.keys().await.unwrap().try_collect().await.unwrap();
            let mut values = Vec::new();
            for key in keys {
                values.extend(bucket.get(key).await.unwrap());
            }
            values
        })
    }

    pub fn subscribe(&self, subject: &'static str) -> async_nats::Subscriber {
        let subscriber = self.runtime.block_on(self.client.subscribe(subject)).unwrap();
        self.bucket();
        subscriber
    }

    /// What has come so far.
    pub fn drain(&self, subscriber: &mut async_nats::Subscriber) -> Vec<Bytes> {
        self.bucket();
        let until = async { tokio::time::sleep(Duration::from_millis(200)).await };
        self.runtime.block_on(subscriber.take_until(until).map(|it| it.payload).collect())
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let bucket = self.bucket();
        let keys =
            self.runtime.block_on(async { bucket.keys().await.unwrap().try_collect().await });
        let keys: Vec<String> = keys.unwrap();
        keys.into_iter().filter(|key| key.starts_with(prefix)).collect()
    }

    fn get(&self, key: &str) -> String {
        let value = self.runtime.block_on(self.bucket().get(key)).unwrap();
        String::from_utf8(value.unwrap_or_default().into()).unwrap()
    }

    pub fn max_bytes(&self) -> i64 {
        self.bucket().stream.cached_info().config.max_bytes
    }

    fn bucket(&self) -> kv::Store {
        let context = || jetstream::new(self.client.clone());
        self.runtime.block_on(async { context().get_key_value("flowhub").await }).unwrap()
    }
}

pub fn is_revoked(hub: &HubProcess, credential: &Credential) -> Option<bool> {
    let found = hub.state().registry().unwrap().lookup(&credential.secret.public()).unwrap();
    found.map(|enrollment| enrollment.revoked)
}

#[test]
#[ignore = "needs nats-server"]
fn a_credential_works_on_every_hub_until_it_is_revoked_on_any() {
    let fleet = Fleet::start(1, 3, &[]);
    let credential = fleet.hubs[1].state().enroll("amr", Role::Robot).unwrap();
    eventually("the enrolment", || is_revoked(&fleet.hubs[2], &credential));
    let clients = [0, 2].map(|hub| connect(&fleet.on(hub, credential.clone())));
    connect(&fleet.on(2, fleet.hubs[0].operator()));

    let visitor = Visitor::new(&fleet.nats);
    let stored: String = visitor.keys("").iter().map(|key| visitor.get(key)).collect();
    let hub_key = std::fs::read_to_string(fleet.hubs[0].directory.path().join("hub.key")).unwrap();
    assert!(
        stored.contains(&credential.secret.public().to_string())
            && !stored.contains(hub_key.trim())
    );

    fleet.hubs[2].run(&["revoke", "amr"]).success();
    let successor = fleet.hubs[2].state().enroll("amr", Role::Robot).unwrap();
    for client in clients {
        let error = eventually("the cut", || client.wait_connected(PATIENCE).err());
        assert_eq!(error.code(), Some(RefusalCode::Revoked));
    }
    eventually("its successor", || is_revoked(&fleet.hubs[0], &successor));
    connect(&fleet.on(0, successor));

    let leaked = fleet.hubs[0].operator();
    fleet.hubs[0].run(&["revoke", "operator"]).success();
    for hub in &fleet.hubs {
        eventually("a new local key", || {
            (hub.operator().secret.public() != leaked.secret.public()).then_some(())
        });
        assert_eq!(is_revoked(hub, &leaked), Some(true));
        hub.run(&["ping"]).success();
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_record_that_no_hub_made_lets_no_one_in_and_is_put_right() {
    let fleet = Fleet::start(1, 2, &[]);
    let genuine = fleet.enroll("amr", Role::Robot);
    let stranger =
        Credential { secret: flowhub::identity::SecretKey::generate(), ..genuine.clone() };
    let [genuine_key, strange_key] = [&genuine, &stranger].map(|it| it.secret.public());
    let [name, forged_name] =
        [genuine_key, strange_key].map(|it| format!("enrolled.{}", hex::encode(it.0)));
    let visitor = Visitor::new(&fleet.nats);
    let (record, bucket) = (visitor.get(&name), visitor.bucket());
    let forged = record.replace(&genuine_key.to_string(), &strange_key.to_string());
    assert_ne!(forged, record);
    visitor.runtime.block_on(bucket.put(forged_name, forged.into())).unwrap();
    visitor.runtime.block_on(bucket.delete(&name)).unwrap();
    eventually("the deleted record", || (visitor.get(&name) == record).then_some(()));
    visitor.runtime.block_on(bucket.stream.purge().into_future()).unwrap();
    eventually("the purged record", || (visitor.get(&name) == record).then_some(()));
    let refusal = Client::start(&stranger).unwrap().wait_connected(PATIENCE).unwrap_err();
    assert_eq!(refusal.code(), Some(RefusalCode::UnknownIdentity));
}

#[test]
#[ignore = "needs nats-server"]
fn records_that_were_deleted_together_are_all_put_back() {
    let mut fleet = Fleet::start(1, 1, &[]);
    _ = ["amr", "tug"].map(|name| fleet.enroll(name, Role::Robot));
    let visitor = Visitor::new(&fleet.nats);
    let both = || Some(visitor.keys("enrolled.")).filter(|names| names.len() == 2);
    let (names, bucket) = (eventually("both records", both), visitor.bucket());
    // Stopped, so that the hub meets both deletions in one reading.
    fleet.hubs[0].process.signal(Signal::STOP);
    names.iter().for_each(|name| visitor.runtime.block_on(bucket.delete(name)).unwrap());
    fleet.hubs[0].process.signal(Signal::CONT);
    eventually("both records again", both);
}

#[test]
#[ignore = "needs nats-server"]
fn what_was_done_apart_is_merged_even_into_a_bucket_that_was_lost() {
    let mut fleet = Fleet::start(1, 2, &[]);
    let old = fleet.enroll("old", Role::Robot);
    fleet.nats.kill(0);
    std::fs::remove_dir_all(fleet.nats.store(0)).unwrap();
    let states: Vec<StateDir> = fleet.hubs.iter().map(HubProcess::state).collect();
    states[1].revoke("old").unwrap();
    let twins = [0, 1].map(|hub| states[hub].enroll("twin", Role::Robot).unwrap());
    let many = Vec::from_iter(
        (0..200).map(|it| states[0].enroll(&format!("amr-{it}"), Role::Robot).unwrap()),
    );
    await_status(&fleet.hubs[0], "the outage", |status| status["backbone"] == "down");
    fleet.nats.restart(0);

    eventually("the revocation", || is_revoked(&fleet.hubs[0], &old).filter(|revoked| *revoked));
    many.iter()
        .for_each(|it| assert!(!eventually("an enrolment", || is_revoked(&fleet.hubs[1], it))));
    eventually("one twin on both hubs", || {
        let [first, second] =
            [0, 1].map(|hub| twins.each_ref().map(|it| is_revoked(&fleet.hubs[hub], it)));
        (first == second && first.contains(&Some(true)) && first.contains(&Some(false)))
            .then_some(())
    });
}
