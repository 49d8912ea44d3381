//! Why a message went no further. Each such message is counted under exactly one reason.

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            pub const ALL: [DropReason; [$($name),*].len()] = [$(Self::$variant),*];

            /// The label in metrics and listings.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

drop_reasons! {
    Malformed = "malformed",
    TooLarge = "too_large",
    NotLoggedIn = "not_logged_in",
    /// The sender's ID is logged in, but from another address or connection.
    ForgedSender = "forged_sender",
    PermissionDenied = "permission_denied",
    PermissionRaised = "permission_raised",
    EncryptionRequired = "encryption_required",
    DecryptionError = "decryption_error",
    Replayed = "replayed",
    KeyExhausted = "key_exhausted",
    UnknownReceiver = "unknown_receiver",
    ForeignReceiver = "foreign_receiver",
    ReceiverOffline = "receiver_offline",
    /// The receiver has too many requests unanswered.
    ReceiverBusy = "receiver_busy",
    UnaskedReply = "unasked_reply",
    /// A resend whose answer is no longer kept.
    Forgotten = "forgotten",
    /// A new request with the counter of one that is still remembered.
    CounterReused = "counter_reused",
    RingFull = "ring_full",
    ControlBacklog = "control_backlog",
    ShardBacklog = "shard_backlog",
    StorageBacklog = "storage_backlog",
    StorageFailed = "storage_failed",
    LoginRefused = "login_refused",
    /// A login whose challenge is old, used or made for another address.
    StaleLogin = "stale_login",
    /// A resent login whose first copy still waits for the registry.
    LoginPending = "login_pending",
    NodeFull = "node_full",
    StreamBacklog = "stream_backlog",
    StreamClosed = "stream_closed",
    /// Counts connections, as does the next.
    StreamStalled = "stream_stalled",
    TooManyStreams = "too_many_streams",
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drops([u64; DropReason::ALL.len()]);

impl Drops {
    #[inline]
    pub fn count(&mut self, reason: DropReason) {
        self.0[reason as usize] += 1;
    }

    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.into_iter().zip(self.0)
    }
}
