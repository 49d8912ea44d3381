//! The additions to the protocol that two ends can agree on in their handshake.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    /// Datagrams of any size that the path carries, and fragments that start anywhere.
    AnySize,
    /// Each ACK says how much the receiver's socket can take.
    SocketRoom,
    /// A receiver that has no memory for a message says so with FLOW_WAIT.
    FlowWait,
    /// A datagram of commands is marked as one.
    CommandMark,
    /// Calls travel on control streams of their own.
    CallStreams,
    /// A call's parameters or result follow its JSON as bytes.
    CallPayloads,
    /// The hub says how much of a flow its subscribers want.
    Demand,
    /// Consecutive messages of a flow may share a frame, FLOW_RUN.
    Runs,
    /// Calls outlive connections and have progress, and an Operation may have several servers.
    LongCalls,
    /// Subscribers may share flows in a group.
    Groups,
    /// A client says when its application is told to stop.
    StopReports,
    /// What a client has asked for outlives its connection, and reliable messages have positions.
    Sessions,
    /// The stored class, and readers of what is stored.
    Stored,
    /// Heartbeats and ACKs that the hub has no early need of may be marked as lazy.
    Lazy,
    /// One that only the peer knows.
    #[serde(other)]
    Unknown,
}

/// A set of features. On the wire it is a list of their names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Feature>", into = "Vec<Feature>")]
pub struct Features(u32);

impl Features {
    pub const NONE: Features = Features(0);
    pub const ALL: Features = Features((1 << Feature::Unknown as u8) - 1);

    #[inline]
    pub fn has(self, feature: Feature) -> bool {
        self.0 >> feature as u8 & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        *self == Features::NONE
    }
}

impl From<Vec<Feature>> for Features {
    fn from(list: Vec<Feature>) -> Features {
        Features(list.into_iter().fold(0, |set, it| set | 1 << it as u8) & Features::ALL.0)
    }
}

impl From<Features> for Vec<Feature> {
    fn from(set: Features) -> Vec<Feature> {
        use Feature::*;
        let known = [
            AnySize,
            SocketRoom,
            FlowWait,
            CommandMark,
            CallStreams,
            CallPayloads,
            Demand,
            Runs,
            LongCalls,
            Groups,
            StopReports,
            Sessions,
            Stored,
            Lazy,
        ];
        known.into_iter().filter(|&feature| set.has(feature)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_feature_is_listed_and_an_unknown_one_is_left_out() {
        assert_eq!(Features::from(Vec::from(Features::ALL)), Features::ALL);
        let set: Features = serde_json::from_str(r#"["demand","teleport"]"#).unwrap();
        assert_eq!(serde_json::to_string(&set).unwrap(), r#"["demand"]"#);
    }
}
