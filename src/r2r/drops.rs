//! Why a message went no further. Each such message is counted under exactly one reason.

crate::ledger::drop_reasons! {
    Malformed "malformed" "breaks the format",
    TooLarge "too_large" "over a limit on sizes",
    NotLoggedIn "not_logged_in" "names a sender that is not logged in",
    ForgedSender "forged_sender" "its sender is logged in, but from another address or connection",
    PermissionDenied "permission_denied" "has too low a permission for its command",
    PermissionRaised "permission_raised" "claims a higher permission than its sender has",
    EncryptionRequired "encryption_required" "plain, and from or to a unit that must encrypt",
    DecryptionError "decryption_error" "does not decrypt",
    Replayed "replayed" "was seen before",
    KeyExhausted "key_exhausted" "its key is used up",
    UnknownReceiver "unknown_receiver" "for a unit that does not exist",
    ForeignReceiver "foreign_receiver" "for a node that this one does not know",
    ReceiverOffline "receiver_offline" "for a unit that is offline",
    ReceiverBusy "receiver_busy" "its receiver has too many requests unanswered",
    UnaskedReply "unasked_reply" "answers no open request",
    Forgotten "forgotten" "resend whose answer is no longer kept",
    CounterReused "counter_reused" "new request with the counter of one that is still remembered",
    RingFull "ring_full" "the ring to another shard was full",
    ControlBacklog "control_backlog" "the queue to the control half was full",
    ShardBacklog "shard_backlog" "the queue to a shard was full",
    StorageBacklog "storage_backlog" "the queue to the registry was full",
    StorageFailed "storage_failed" "error of the registry",
    LoginRefused "login_refused" "login with a bad proof",
    StaleLogin "stale_login" "login whose challenge is old, used or made for another address",
    LoginPending "login_pending" "resent login whose first copy still waits for the registry",
    NodeFull "node_full" "registration for which no ID is left",
    StreamBacklog "stream_backlog" "the queue to a TCP unit was full",
    StreamClosed "stream_closed" "partly read or not yet written when its connection closed",
    StreamStalled "stream_stalled" "connection that had no unit, or took nothing",
    TooManyStreams "too_many_streams" "connection that came while too many had no unit",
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
        DropReason::ALL.iter().copied().zip(self.0)
    }
}
