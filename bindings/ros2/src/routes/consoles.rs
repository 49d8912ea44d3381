//! From consoles' flows to a robot's latched topic. In ROS a latched value goes with its publisher,
//! where the hub would keep it, so each flow has a writer that lasts only as long as it does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flowhub::{Message, Received, Subscriber};
use tokio::time::Instant;

use super::{Import, LINGER, sleep_until};
use crate::bridge::Bridge;
use crate::dds::Writer;
use crate::log::Trouble;

/// The hub closes a departed publisher's flow just after it has given the values that it kept.
const TRIAL_TIME: Duration = Duration::from_millis(250);

struct Source {
    writer: Writer,
    stage: Stage,
}

enum Stage {
    /// Its publisher may have gone, so its messages wait until this time after the first.
    OnTrial(Vec<Message>, Option<Instant>),
    Live,
    /// Its flow has been cut off.
    Away,
    Ending(Instant),
}

impl Source {
    fn due(&self) -> Option<Instant> {
        match self.stage {
            Stage::OnTrial(_, due) => due,
            Stage::Live | Stage::Away => None,
            Stage::Ending(due) => Some(due),
        }
    }
}

pub async fn latch(route: &Import, bridge: &Bridge, flows: &Subscriber) -> anyhow::Result<()> {
    let (mut sources, mut trouble) = (BTreeMap::<Arc<str>, Source>::new(), Trouble::default());
    loop {
        tokio::task::consume_budget().await;
        let next = sources.iter().filter_map(|(name, it)| Some((it.due()?, name.clone()))).min();
        let (due, name) = next.unzip();
        let received = tokio::select! {
            received = flows.next_async() => received?,
            () = sleep_until(due) => {
                if let Some((name, Source { writer, stage: Stage::OnTrial(held, _) })) =
                    name.and_then(|name| sources.remove_entry(&name))
                {
                    for message in held {
                        route.deliver(bridge, &writer, &message).await;
                    }
                    sources.insert(name, Source { writer, stage: Stage::Live });
                }
                continue;
            }
        };
        route.report(&received, &mut trouble);
        match received {
            Received::Opened(flow) => {
                let source = sources.entry(flow.name.clone()).or_insert_with(|| Source {
                    writer: Writer::open(&bridge.domain, &route.channel, route.profile),
                    stage: Stage::OnTrial(Vec::new(), None),
                });
                if !flow.qos.latched || matches!(source.stage, Stage::Away | Stage::Ending(_)) {
                    source.stage = Stage::Live;
                }
                source.writer.keep_for_late_joiners(flow.qos.keep_last as usize);
                source.writer.introduced().await;
            }
            Received::Message(message) => match sources.get_mut(&message.flow.name) {
                Some(Source { stage: Stage::OnTrial(held, due), .. }) => {
                    due.get_or_insert(Instant::now() + TRIAL_TIME);
                    held.push(message);
                }
                Some(source) => route.deliver(bridge, &source.writer, &message).await,
                None => {}
            },
            // With a cause it may resume, and would not repeat its messages. If not, a gap says so.
            Received::Closed(flow, close) => match sources.get_mut(&flow.name) {
                Some(Source { stage: Stage::OnTrial(..), .. }) => _ = sources.remove(&flow.name),
                Some(source) if close.cause.is_none() => {
                    source.stage = Stage::Ending(Instant::now() + LINGER)
                }
                Some(source) => source.stage = Stage::Away,
                None => {}
            },
            Received::Gap(gap) if gap.count.is_none() => {
                if let Some(Source { stage: stage @ Stage::Away, .. }) =
                    sources.get_mut(&gap.flow.name)
                {
                    *stage = Stage::Ending(Instant::now() + LINGER);
                }
            }
            _ => {}
        }
    }
}
