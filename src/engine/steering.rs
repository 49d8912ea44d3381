//! What the process that runs a hub can ask of it.

use std::sync::Arc;

use super::Hub;
use crate::hub::Closed;
use crate::hub::rules::Rules;

impl Hub {
    /// Puts new rules in force, and ends whatever they no longer allow.
    pub async fn set_rules(&self, rules: Arc<Rules>) -> Closed {
        let closed = self.mailboxes.visit_directory(|directory, _| directory.set_rules(rules));
        closed.await.unwrap_or_default()
    }

    /// Completes once each of the hub's threads has taken a turn.
    pub async fn answer_roll_call(&self) {
        let mailboxes = &self.mailboxes;
        _ = tokio::join!(
            mailboxes.visit_shards(|_| ()),
            mailboxes.visit_directory(|_, _| ()),
            mailboxes.registry_turn.notified(),
            mailboxes.state_writer.next_turn(),
            self.observer.spawn(async {}),
            async { mailboxes.r2r.as_ref()?.visit(|_, _| ()).await },
            async { self.fleet.as_ref()?.0.next_turn().await },
        );
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::time::Duration;

    use crate::engine::{Config, Hub};
    use crate::registry::StateDir;

    const STATE_VARIABLE: &str = "PANICKING_HUB_STATE";

    /// Runs itself again, since the hub takes its process down.
    #[test]
    fn a_panic_in_one_shard_ends_the_process() {
        if let Some(directory) = std::env::var_os(STATE_VARIABLE) {
            return run_hub_that_panics(&StateDir::open(directory).unwrap());
        }
        let directory = tempfile::tempdir().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_panic_in_one_shard_ends_the_process", "--nocapture"]);
        child.env(STATE_VARIABLE, directory.path()).current_dir(directory.path());
        let output = child.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{stderr}");
        assert!(stderr.contains("shard-1") && stderr.contains("a broken invariant"), "{stderr}");
        drop(StateDir::open(directory.path()).unwrap().lock().expect("its lock went with it"));
    }

    fn run_hub_that_panics(state: &StateDir) {
        let mut config = Config::new("127.0.0.1:0".parse().unwrap());
        config.hub.shards = 2;
        let hub = Hub::start(state, &config).unwrap();
        let visit = hub.mailboxes.visit_shards(|it| assert!(it.index == 0, "a broken invariant"));
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(visit);
        std::thread::sleep(Duration::from_secs(20));
        std::process::exit(0);
    }
}
