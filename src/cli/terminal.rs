//! Output that a peer's text cannot take over, and that does not panic on a closed pipe.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Escapes whatever could move the cursor, start a line or reorder the text around it.
pub fn safe(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

fn is_unsafe(character: char) -> bool {
    // The rest are Unicode's line separators and direction controls.
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes one [`safe`] line of results to stdout.
pub fn print(line: impl Display) -> io::Result<()> {
    unless_unread(writeln!(io::stdout(), "{}", safe(&line.to_string())))
}

/// Writes one line of JSON to stdout.
pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    unless_unread(write_json(&mut io::stdout().lock(), value))
}

/// A command whose reader has left still runs to its end, so that its exit status stays true.
fn unless_unread(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|error| if has_no_reader(io::stdout()) { Ok(()) } else { Err(error) })
}

/// Whether it is a pipe, a socket or a terminal whose other end has closed.
pub fn has_no_reader(output: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&output, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

/// Runs `action` on a thread of its own once stdout has no reader, even if nothing is written.
pub fn on_closed_stdout(action: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        let wait = || poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None);
        if rustix::io::retry_on_intr(wait).is_ok() {
            action();
        }
    });
}

/// JSON escapes only the ASCII controls by itself; here the other unsafe characters are too.
pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    for piece in serde_json::to_string(value)?.split_inclusive(is_unsafe) {
        match piece.chars().next_back().filter(|&last| is_unsafe(last)) {
            Some(last) => {
                write!(out, "{}\\u{:04x}", piece.trim_end_matches(last), u32::from(last))?
            }
            None => out.write_all(piece.as_bytes())?,
        }
    }
    writeln!(out)
}

/// Writes one [`safe`] line to stderr. If that fails there is nowhere left to say so.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", safe(&line.to_string())).as_bytes());
}

/// Whether `error` only means that stdout's reader has had enough, as `head` does.
pub fn is_closed_stdout(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    // Any other broken pipe is a real failure.
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe) && has_no_reader(io::stdout())
}

/// Ends a command, with its error on stderr if it failed.
pub fn exit_code(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        if is_closed_stdout(&error) {
            return ExitCode::SUCCESS;
        }
        note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_and_other_text_is_kept() {
        assert_eq!(safe("größe \"5\" 温度"), "größe \"5\" 温度");
        assert_eq!(safe("a\x1b[2J\r\n\u{9b}\u{202e}b"), r"a\u{1b}[2J\r\n\u{9b}\u{202e}b");
    }
}
