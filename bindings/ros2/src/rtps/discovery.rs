//! What participants announce of themselves and of their endpoints: section 9.6.2.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use bytes::Bytes;

use super::wire::{self, Fields, PID_ENDPOINT_GUID, PID_KEY_HASH, PID_PARTICIPANT_GUID};
use super::{EntityId, Guid, Prefix, Profile};

pub const PARTICIPANT: EntityId = [0, 0, 1, 0xc1];
/// How long others wait for a bridge that has fallen silent.
const LEASE: Duration = Duration::from_secs(15);
const DEFAULT_LEASE: Duration = Duration::from_secs(100);
/// Implementations differ on how they write "never", but all write more than this.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_TEXT_BYTES: usize = 512;

const PID_LEASE_DURATION: u16 = 0x0002;
const PID_TOPIC_NAME: u16 = 0x0005;
const PID_TYPE_NAME: u16 = 0x0007;
const PID_DOMAIN_ID: u16 = 0x000f;
const PID_PROTOCOL_VERSION: u16 = 0x0015;
const PID_VENDOR_ID: u16 = 0x0016;
const PID_RELIABILITY: u16 = 0x001a;
const PID_DURABILITY: u16 = 0x001d;
const PID_DEADLINE: u16 = 0x0023;
const PID_LIFESPAN: u16 = 0x002b;
const PID_USER_DATA: u16 = 0x002c;
const PID_UNICAST_LOCATOR: u16 = 0x002f;
const PID_DEFAULT_UNICAST_LOCATOR: u16 = 0x0031;
const PID_METATRAFFIC_UNICAST_LOCATOR: u16 = 0x0032;
const PID_HISTORY: u16 = 0x0040;
const PID_BUILTIN_ENDPOINT_SET: u16 = 0x0058;

const PARAMETER_LIST_HEADER: [u8; 4] = [0, 3, 0, 0];
/// Writers and readers of participants, publications and subscriptions.
const BUILTIN_ENDPOINTS: u32 = 0x3f;
const LOCATOR_UDP_V4: u32 = 1;

#[derive(Debug)]
pub struct Announcement {
    pub prefix: Prefix,
    pub domain: Option<u32>,
    pub lease: Duration,
    pub discovery_addresses: Vec<SocketAddrV4>,
    pub data_addresses: Vec<SocketAddrV4>,
}

/// A reader or a writer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    pub guid: Guid,
    pub topic: String,
    pub dds_type: String,
    /// ROS announces it from Iron on.
    pub type_hash: Option<String>,
    pub profile: Profile,
    /// The history's, which not every implementation announces.
    pub depth: Option<usize>,
    /// In place of its participant's.
    pub addresses: Vec<SocketAddrV4>,
}

impl Announcement {
    pub fn parse(payload: &[u8]) -> Option<Announcement> {
        let all =
            |wanted| wire::parameters(payload).filter(move |it| it.0 == wanted).map(|it| it.1);
        let lease = all(PID_LEASE_DURATION).find_map(|mut it| it.duration());
        Some(Announcement {
            prefix: all(PID_PARTICIPANT_GUID).next()?.guid()?.prefix,
            domain: all(PID_DOMAIN_ID).find_map(|mut it| it.u32()),
            lease: lease.unwrap_or(DEFAULT_LEASE).min(LONGEST),
            discovery_addresses: all(PID_METATRAFFIC_UNICAST_LOCATOR).filter_map(locator).collect(),
            data_addresses: all(PID_DEFAULT_UNICAST_LOCATOR).filter_map(locator).collect(),
        })
    }

    /// A bridge's own. It takes discovery and data on one socket, so they keep their order.
    pub fn encode(prefix: Prefix, domain: u32, address: SocketAddrV4) -> Bytes {
        let mut list = list_for(prefix);
        let (port, ip) = (u32::from(address.port()).to_le_bytes(), address.ip().octets());
        let locator = [&LOCATOR_UDP_V4.to_le_bytes()[..], &port, &[0; 12], &ip];
        wire::put_parameter(&mut list, PID_METATRAFFIC_UNICAST_LOCATOR, &locator);
        wire::put_parameter(&mut list, PID_DEFAULT_UNICAST_LOCATOR, &locator);
        wire::put_parameter(&mut list, PID_DOMAIN_ID, &[&domain.to_le_bytes()]);
        wire::put_parameter(&mut list, PID_LEASE_DURATION, &[&wire::duration(LEASE)]);
        wire::put_parameter(
            &mut list,
            PID_BUILTIN_ENDPOINT_SET,
            &[&BUILTIN_ENDPOINTS.to_le_bytes()],
        );
        wire::put_sentinel(&mut list);
        list.into()
    }
}

impl Endpoint {
    pub fn is_writer(&self) -> bool {
        self.guid.is_writer()
    }

    /// Whether one of the two writes what the other reads.
    pub(super) fn matches(&self, other: &Endpoint) -> bool {
        let (writer, reader) = if self.is_writer() { (self, other) } else { (other, self) };
        self.is_writer() != other.is_writer()
            && (&self.topic, &self.dds_type) == (&other.topic, &other.dds_type)
            && writer.profile.satisfies(reader.profile)
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Endpoint> {
        let (mut endpoint, mut reliable) = (Endpoint::default(), None);
        for (id, mut value) in wire::parameters(payload) {
            let mut text = move || value.text().filter(|text| text.len() <= MAX_TEXT_BYTES);
            let mut finite = move || value.duration().filter(|it| !it.is_zero() && *it < LONGEST);
            match id {
                PID_ENDPOINT_GUID => endpoint.guid = value.guid()?,
                PID_TOPIC_NAME => endpoint.topic = text()?.into(),
                PID_TYPE_NAME => endpoint.dds_type = text()?.into(),
                PID_RELIABILITY => reliable = Some(value.u32()? > 1),
                PID_DURABILITY => endpoint.profile.latched = value.u32()? > 0,
                PID_DEADLINE => endpoint.profile.deadline = finite(),
                PID_LIFESPAN => endpoint.profile.lifespan = finite(),
                PID_UNICAST_LOCATOR => endpoint.addresses.extend(locator(value)),
                PID_HISTORY => {
                    let (keeps_all, depth) = (value.u32()? == 1, value.u32()? as usize);
                    endpoint.depth = Some(if keeps_all { usize::MAX } else { depth.max(1) });
                }
                PID_USER_DATA => {
                    let mut pairs = text().unwrap_or_default().split(';');
                    let hash = pairs.find_map(|pair| pair.strip_prefix("typehash="));
                    endpoint.type_hash = hash.map(String::from);
                }
                _ => {}
            }
        }
        endpoint.profile.reliable = reliable.unwrap_or(endpoint.is_writer());
        Some(endpoint)
    }

    pub(super) fn encode(&self) -> Bytes {
        let Profile { reliable, latched, deadline, lifespan } = self.profile;
        let mut list = list_for(self.guid.prefix);
        let mut put = |id, value: &[&[u8]]| wire::put_parameter(&mut list, id, value);
        let counted = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        put(PID_ENDPOINT_GUID, &[&self.guid.to_bytes()]);
        put(PID_KEY_HASH, &[&self.guid.to_bytes()]);
        put(PID_TOPIC_NAME, &[&counted(&format!("{}\0", self.topic))]);
        put(PID_TYPE_NAME, &[&counted(&format!("{}\0", self.dds_type))]);
        put(PID_RELIABILITY, &[&(1 + u32::from(reliable)).to_le_bytes(), &[0; 8]]);
        put(PID_DURABILITY, &[&u32::from(latched).to_le_bytes()]);
        for (id, duration) in [(PID_DEADLINE, deadline), (PID_LIFESPAN, lifespan)] {
            duration.into_iter().for_each(|it| put(id, &[&wire::duration(it.min(LONGEST))]));
        }
        if let Some(hash) = &self.type_hash {
            put(PID_USER_DATA, &[&counted(&format!("typehash={hash};"))]);
        }
        wire::put_sentinel(&mut list);
        list.into()
    }
}

fn list_for(prefix: Prefix) -> Vec<u8> {
    let mut list = PARAMETER_LIST_HEADER.to_vec();
    wire::put_parameter(&mut list, PID_PROTOCOL_VERSION, &[&wire::VERSION]);
    wire::put_parameter(&mut list, PID_VENDOR_ID, &[&wire::VENDOR]);
    wire::put_parameter(&mut list, PID_PARTICIPANT_GUID, &[&prefix, &PARTICIPANT]);
    list
}

fn locator(mut value: Fields) -> Option<SocketAddrV4> {
    let (kind, port) = (value.u32()?, value.u32()?.try_into().ok()?);
    value.take(12)?;
    let address = SocketAddrV4::new(Ipv4Addr::from(value.array::<4>()?), port);
    (kind == LOCATOR_UDP_V4).then_some(address)
}

/// Of a peer's addresses, the one on the interface that it was heard from.
pub fn choose(addresses: &[SocketAddrV4], heard_from: Ipv4Addr) -> Option<SocketAddrV4> {
    let rank = |it: &&SocketAddrV4| {
        (*it.ip() != heard_from, it.ip().is_loopback() != heard_from.is_loopback())
    };
    addresses.iter().min_by_key(rank).copied()
}
