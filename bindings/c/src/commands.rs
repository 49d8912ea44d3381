//! The command receiver.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use flowhub::{CommandReceiver, Drive, StopReason};

use self::flowhub_stop_reason::*;
use crate::boundary::{boxed, guard, guard_or, produce, release, required, text};
use crate::client::{client_of, flowhub_client};
use crate::message::flowhub_message;
use crate::status::{Failure, Outcome, flowhub_status};
use crate::waiting::{Pollable, finish};

/// Gets the commands of one flow, and says when to stop.
pub struct flowhub_commands {
    inner: Pollable<CommandReceiver>,
}

#[repr(C)]
pub enum flowhub_stop_reason {
    /// No fresh command has come within the deadline.
    FLOWHUB_STOP_DEADLINE = 1,
    /// The connection to the hub is down.
    FLOWHUB_STOP_PAUSED = 2,
    /// The commander has gone, or the receiver was closed.
    FLOWHUB_STOP_CLOSED = 3,
    /// Another commander has the flow. Its commands follow.
    FLOWHUB_STOP_TAKEN_OVER = 4,
    /// An operator has held the robot with `flowhub hold`.
    FLOWHUB_STOP_HELD = 5,
}

fn inner(commands: Option<&flowhub_commands>) -> Outcome<&Pollable<CommandReceiver>> {
    Ok(&required(commands, "the command receiver")?.inner)
}

/// Subscribes to one flow, and accepts it only with the command class.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscribe_commands(
    client: Option<&flowhub_client>,
    name: *const c_char,
    commands: Option<&mut MaybeUninit<*mut flowhub_commands>>,
) -> flowhub_status {
    produce(commands, || {
        // SAFETY: it is null or a C string.
        let name = unsafe { text(name, "the name") }?;
        let receiver = finish(client_of(client)?.commands_async(name))?;
        Ok(boxed(flowhub_commands { inner: Pollable::new(receiver) }))
    })
}

/// FLOWHUB_OK gives the newest command. FLOWHUB_STOP comes once a deadline without one, whatever
/// becomes of the hub, and sets `reason` unless that is NULL. FLOWHUB_TIMEOUT means that the last
/// answer still holds. On anything else, stop too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_commands_recv(
    commands: Option<&flowhub_commands>,
    timeout_ms: i32,
    reason: Option<&mut MaybeUninit<flowhub_stop_reason>>,
    command: Option<&mut MaybeUninit<*mut flowhub_message>>,
) -> flowhub_status {
    produce(command, || {
        let inner = inner(commands)?;
        let drive = inner.wait(timeout_ms, |from| async { Ok(from.recv_async().await) });
        let (why, text) = match drive? {
            Drive::Command(command) => {
                return Ok(flowhub_message::give(command));
            }
            Drive::Stop(StopReason::Deadline) => (FLOWHUB_STOP_DEADLINE, "no fresh command"),
            Drive::Stop(StopReason::Paused) => (FLOWHUB_STOP_PAUSED, "the connection is down"),
            Drive::Stop(StopReason::Closed) => (FLOWHUB_STOP_CLOSED, "the flow has closed"),
            Drive::Stop(StopReason::Held) => (FLOWHUB_STOP_HELD, "an operator holds the robot"),
            Drive::Stop(StopReason::TakenOver) => {
                (FLOWHUB_STOP_TAKEN_OVER, "another commander took over")
            }
        };
        reason.map(|reason| reason.write(why));
        Err(Failure::new(flowhub_status::FLOWHUB_STOP, text))
    })
}

/// An error if commands can never come again, as when the credential has been revoked.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_commands_check(commands: Option<&flowhub_commands>) -> flowhub_status {
    guard(|| Ok(inner(commands)?.get()?.check()?))
}

/// A descriptor to poll for `flowhub_commands_recv`, or -1. A stop makes it readable too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_commands_fd(commands: Option<&flowhub_commands>) -> i32 {
    guard_or(-1, || inner(commands)?.descriptor())
}

/// Unsubscribes. From then on it gives only FLOWHUB_STOP, at once.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_commands_close(commands: Option<&flowhub_commands>) {
    guard(|| inner(commands)?.get().map(CommandReceiver::close));
}

/// Closes it too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_commands_free(commands: Option<Box<flowhub_commands>>) {
    release(commands);
}
