//! Commands: only fresh ones reach a robot's nodes, and a zero follows the last.

use std::time::Duration;

use bytes::Bytes;
use flowhub::{DropReason, PublishOptions, Publisher, Qos, StopReason};
use tokio::time::Instant;

use super::age::Clocks;
use super::export::robots_schema;
use super::{import, sleep_until};
use crate::bridge::Bridge;
use crate::dds::{Profile, Reader, Writer, cdr};
use crate::log::{Trouble, count_drops, note};
use crate::names::Channel;
use crate::settings::Rule;

/// A best-effort subscriber could miss a single zero.
const ZEROS: u32 = 3;
const ZERO_INTERVAL: Duration = Duration::from_millis(20);

/// How often a console that is sending asks for a flow that it has been refused.
const CLAIM_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub struct Drive {
    pub channel: Channel,
    pub robot: String,
    pub topic: String,
    pub flow: String,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Obey {
    pub flow: String,
    pub channel: Channel,
    pub profile: Profile,
}

/// Brakes when it is dropped, if the robot is being driven.
struct Wheels<'a> {
    channel: &'a Channel,
    writer: Writer,
    /// The last command and its time, until it has been undone.
    last: Option<(Bytes, Instant)>,
    zeros_left: u32,
}

impl Drive {
    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        // Best-effort, so that DDS never repeats an old command.
        let mut reader = Reader::open(&bridge.domain, &self.channel, Profile::BEST_EFFORT);
        bridge.domain.until(|graph| !graph.writers(&self.channel.topic).is_empty()).await;
        let schema = robots_schema(bridge, &self.robot, &self.topic, &self.channel.type_name).await;
        let qos = self.rule.adjust(Qos::command());
        let options = PublishOptions::new(qos).schema(schema);
        // What the flow's TTL cannot see is the wait before the publish call.
        let longest_wait = qos.ttl.unwrap_or_default() / 2;

        let (mut trouble, mut clocks) = (Trouble::default(), Clocks::default());
        let (mut publisher, mut next_claim) = (None::<Publisher>, Instant::now());
        loop {
            // The flow is claimed only for a command, so that an idle console displaces no one.
            let mut command = reader.next().await;
            if publisher.is_none() && Instant::now() >= next_claim {
                next_claim = Instant::now() + CLAIM_INTERVAL;
                let claimed = bridge.client.publisher_async(&self.flow, options.clone()).await;
                publisher = claimed.map_err(|error| trouble.report(&self.flow, error)).ok();
            }
            let mut superseded = 0;
            while let Some(newer) = reader.try_next() {
                (command, superseded) = (newer, superseded + 1);
            }
            let Some(flow) = &publisher else {
                count_drops(
                    &self.flow,
                    "the hub has refused this console the flow",
                    1 + superseded,
                );
                continue;
            };
            flow.count_dropped(DropReason::Superseded, superseded);
            if clocks.age(&command) > longest_wait {
                flow.count_dropped(DropReason::Expired, 1);
                count_drops(&self.flow, DropReason::Expired.name(), 1);
            } else if let Err(error) = flow.try_publish(&command.payload) {
                trouble.report(&self.flow, error);
                publisher = None;
            }
        }
    }
}

impl Obey {
    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        let writer = Writer::open_for_commands(&bridge.domain, &self.channel, self.profile);
        let mut wheels = Wheels { channel: &self.channel, writer, last: None, zeros_left: 0 };
        let commands = bridge.client.commands_async(&self.flow).await?;
        let (mut trouble, mut next_zero) = (Trouble::default(), None);
        loop {
            tokio::select! {
                drive = commands.recv_async() => match drive {
                    flowhub::Drive::Command(command) => {
                        match import::write(&wheels.writer, &self.channel, &command) {
                            Ok(()) => {
                                wheels.last = Some((command.payload, Instant::now()));
                                (wheels.zeros_left, next_zero) = (ZEROS, None);
                            }
                            Err(cause) => {
                                count_drops(&self.flow, cause, 1);
                                // No `Stop` comes while such commands do.
                                next_zero = next_zero.or(wheels.brake());
                            }
                        }
                    }
                    flowhub::Drive::Stop(reason) => {
                        if wheels.zeros_left == ZEROS {
                            next_zero = wheels.brake();
                            note!("{}: stopped, since {}", self.flow, explain(reason));
                        }
                        match commands.passing_refusal() {
                            Some(refusal) => trouble.report(&self.flow, refusal),
                            None => commands.check()?,
                        }
                    }
                },
                () = sleep_until(next_zero) => next_zero = wheels.brake(),
            }
        }
    }
}

impl Wheels<'_> {
    /// Writes a zero if one is owed, and says when the next is due.
    fn brake(&mut self) -> Option<Instant> {
        self.zeros_left = self.zeros_left.checked_sub(1)?;
        let (last, time) = self.last.as_ref()?;
        let zero = zero(&self.channel.type_name, last, time.elapsed())?;
        self.writer.write(zero);
        Some(Instant::now() + ZERO_INTERVAL)
    }
}

impl Drop for Wheels<'_> {
    fn drop(&mut self) {
        // The last wait lets nodes read the zeros before they learn that the writer has gone.
        while self.brake().is_some() {
            std::thread::sleep(ZERO_INTERVAL);
        }
    }
}

/// What undoes the `last` command. A stamp follows on from that command's, whatever its clock.
fn zero(type_name: &str, last: &[u8], since: Duration) -> Option<Bytes> {
    const STILL: [f64; 6] = [0.0; 6];
    match type_name {
        "geometry_msgs/msg/Twist" => Some(cdr::encode(&STILL)),
        "geometry_msgs/msg/TwistStamped" => {
            let (seconds, nanoseconds, frame): (u32, u32, String) =
                cdr::decode(last).unwrap_or_default();
            let stamp = Duration::new(seconds.into(), nanoseconds);
            // To a controller, no stamp means "now".
            let stamp = if stamp.is_zero() { stamp } else { stamp + since };
            Some(cdr::encode(&(stamp.as_secs() as u32, stamp.subsec_nanos(), frame, STILL)))
        }
        _ => None,
    }
}

fn explain(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Deadline => "no fresh command has come",
        StopReason::Paused => "the hub is silent",
        StopReason::Closed => "the commander has gone",
        StopReason::TakenOver => "another commander has taken over",
        StopReason::Held => "an operator holds this robot",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_stamped_zero_follows_on_from_the_last_command() {
        let last = cdr::encode(&(7u32, 900_000_000u32, "base_link", [1.5f64; 6]));
        let zero = zero("geometry_msgs/msg/TwistStamped", &last, 250 * MS).unwrap();
        assert_eq!(zero, cdr::encode(&(8u32, 150_000_000u32, "base_link", [0f64; 6])));
        assert_eq!(zero.len(), 4 + 24 + 48);
    }
}
