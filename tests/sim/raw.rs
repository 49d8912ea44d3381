//! A client that is driven frame by frame, and so can say what the library never would.

use std::collections::VecDeque;

use flowhub::session::handshake::{Initiator, preferred_ciphers};
use flowhub::session::keys::{Opener, Sealer};
use flowhub::time::Time;
use flowhub::wire::control::{Claim, Control, Empty, FlowOffer, PublishRequest, PublishResponse};
use flowhub::wire::datagram::{self, Ask, ConnectionId, HEADER_BYTES, TAG_BYTES, VERSION};
use flowhub::wire::features::Features;
use flowhub::wire::frame::{FlowId, Frames, Header, Kind};
use flowhub::wire::hello::{Answer, Hello};
use flowhub::wire::signal::{Ack, AckRun};
use flowhub::{Codec, Qos, Role};
use zerocopy::IntoBytes;

use crate::ms;
use crate::world::World;

/// It needs a link that loses nothing.
pub struct Raw {
    pub node: usize,
    /// What the hub has sent, other than control messages.
    pub frames: Vec<(Header, Vec<u8>)>,
    pub controls: VecDeque<(FlowId, Control)>,
    /// The length of the longest datagram that has come.
    pub longest: usize,
    id: ConnectionId,
    sealer: Sealer,
    opener: Opener,
    received: u16,
    control_sequence: u64,
}

pub fn frame(header: Header, body: &[u8]) -> Vec<u8> {
    [header.as_bytes(), body].concat()
}

impl Raw {
    pub fn connect(world: &mut World, name: &str, role: Role) -> Raw {
        Raw::connect_with(world, name, role, Features::NONE)
    }

    pub fn connect_with(world: &mut World, name: &str, role: Role, features: Features) -> Raw {
        let credential = world.enroll(name, role);
        let hello = Hello {
            machine: None,
            reports: true,
            features,
            versions: vec![VERSION.into()],
            ciphers: preferred_ciphers(),
            name: name.into(),
            instance: 1,
            previous: None,
            probe: false,
            group: None,
            software: String::new(),
        };
        let mut initiator =
            Initiator::new(&credential.secret, &credential.hub_key, 1, &hello).unwrap();
        world.has_raw_client = true;
        let node = world.add_machine(credential);
        world.send(node, 0, initiator.datagram());
        world.run_until(ms(1000), "a welcome", |world| !world.nodes[node].unread.is_empty());
        let Some(Answer::Welcome(welcome)) =
            initiator.read_answer(&world.nodes[node].unread.remove(0))
        else {
            panic!("{name} was not welcome");
        };
        let secrets = initiator.secrets(&welcome);
        Raw {
            node,
            frames: Vec::new(),
            controls: VecDeque::new(),
            longest: 0,
            id: welcome.connection,
            sealer: Sealer::new(&secrets),
            opener: Opener::new(&secrets),
            received: 0,
            control_sequence: 0,
        }
    }

    pub fn hub_time(world: &mut World) -> Time {
        let now = world.now;
        world.hub().clock.read(now)
    }

    /// Seals `frames` into one datagram, and gives the hub time to act on it.
    pub fn send(&mut self, world: &mut World, frames: &[u8]) {
        self.seal(world, frames);
        self.listen(world);
    }

    pub fn send_data(&mut self, world: &mut World, flow: FlowId, sequence: u64, body: &[u8]) {
        let header = Header::data(flow, Codec::Binary, sequence, Raw::hub_time(world), body.len());
        self.send(world, &frame(header, body));
    }

    pub fn send_control(&mut self, world: &mut World, flow: FlowId, message: &Control) {
        self.send_encoded_control(world, &message.encode(flow));
    }

    pub fn send_encoded_control(&mut self, world: &mut World, message: &[u8]) {
        self.seal_control(world, message);
        self.listen(world);
    }

    pub fn seal_control(&mut self, world: &mut World, message: &[u8]) {
        self.control_sequence += 1;
        let now = Raw::hub_time(world);
        let header =
            Header::data(FlowId::CONTROL, Codec::Json, self.control_sequence, now, message.len());
        self.seal(world, &frame(header, message));
    }

    /// The first two steps of a publish negotiation.
    pub fn ask_to_publish(
        &mut self,
        world: &mut World,
        name: &str,
        qos: Qos,
    ) -> (FlowId, PublishResponse) {
        let flow = FlowOffer {
            start: None,
            name: name.into(),
            qos,
            codec: Codec::Binary,
            schema: None,
            publisher: None,
            generation: 0,
            may_lag: false,
            handed_over: false,
            reports_drops: false,
            originals: Vec::new(),
        };
        let request = PublishRequest {
            request: self.control_sequence + 1,
            flow,
            claim: Claim::Normal,
            minimum: None,
        };
        self.controls.clear();
        self.send_control(world, FlowId::CONTROL, &Control::PublishRequest(request));
        self.controls.retain(|(_, control)| !matches!(control, Control::Audience(_)));
        match self.controls.pop_front() {
            Some((flow, Control::PublishResponse(response))) => (flow, response),
            other => panic!("the answer to a FLOW_PUBLISH_REQUEST was {other:?}"),
        }
    }

    pub fn publish(&mut self, world: &mut World, name: &str, qos: Qos) -> FlowId {
        let (flow, _) = self.ask_to_publish(world, name, qos);
        self.send_control(world, flow, &Control::PublishAck(Empty {}));
        flow
    }

    /// Reads and acknowledges whatever comes in the next 20 ms.
    pub fn listen(&mut self, world: &mut World) {
        for _ in 0..4 {
            world.run(ms(5));
            let datagrams = std::mem::take(&mut world.nodes[self.node].unread);
            if !datagrams.is_empty() {
                datagrams.into_iter().for_each(|datagram| self.open(datagram));
                let newest = u64::from(self.received - 1).into();
                let ack = Ack { newest, asked_by: newest, delay_micros: 0.into() };
                let run = AckRun { missing: 0.into(), received: self.received.into() };
                let body = [ack.as_bytes(), run.as_bytes()].concat();
                self.seal(
                    world,
                    &frame(Header::signal(Kind::Ack, FlowId::CONTROL, body.len()), &body),
                );
            }
        }
    }

    /// The sequences of the FLOW_DATA that has come on `flow`.
    pub fn sequences(&self, flow: FlowId) -> Vec<u64> {
        let headers = self.frames.iter().map(|(header, _)| header);
        let data =
            headers.filter(|header| header.flow() == flow && header.kind() == Some(Kind::FlowData));
        data.map(|header| header.sequence(0)).collect()
    }

    /// As [`send`](Raw::send), without running the world.
    pub fn seal(&mut self, world: &mut World, frames: &[u8]) {
        let datagram = self.sealed(frames);
        world.send(self.node, 0, &datagram);
    }

    pub fn sealed(&mut self, frames: &[u8]) -> Vec<u8> {
        let mut datagram = [&[0; HEADER_BYTES], frames, &[0; TAG_BYTES]].concat();
        self.sealer.seal(self.id, Ask::Nothing, &mut datagram);
        datagram
    }

    fn open(&mut self, mut datagram: Vec<u8>) {
        let counter = datagram::Header::parse(&datagram).unwrap().1.counter_low();
        self.longest = self.longest.max(datagram.len());
        self.received = self.received.max(counter as u16 + 1);
        for frame in
            Frames(self.opener.open(counter.into(), &mut datagram).unwrap()).map(Result::unwrap)
        {
            match (frame.header.kind(), frame.header.flow()) {
                (Some(Kind::FlowData), FlowId::CONTROL) => {
                    self.controls.extend(Control::parse(frame.body))
                }
                _ => self.frames.push((*frame.header, frame.body.to_vec())),
            }
        }
    }
}
