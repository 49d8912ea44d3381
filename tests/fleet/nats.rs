//! NATS servers with JetStream, alone or as a cluster.

use std::net::TcpListener;
use std::process::Command;

use flowhub_test_support::process::{Process, Signal};
use tempfile::TempDir;

pub struct Nats {
    pub servers: Vec<Process>,
    ports: Vec<u16>,
    directory: TempDir,
}

/// Debian puts it where only root's path looks.
fn program() -> &'static str {
    let runs = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let found = ["nats-server", "/usr/sbin/nats-server"].into_iter().find(runs);
    found.expect("this test needs `apt-get install nats-server`")
}

impl Nats {
    /// `settings` go into each server's configuration.
    pub fn start(count: usize, settings: &str) -> Nats {
        Nats::start_in_domain(count, None, settings)
    }

    pub fn start_in_domain(count: usize, domain: Option<&str>, settings: &str) -> Nats {
        let (name, domain) =
            (domain.unwrap_or("s"), domain.map_or(String::new(), |it| format!(", domain: {it}")));
        // A cluster's ports must be known beforehand, and stay the same after a restart.
        let held =
            Vec::from_iter((0..2 * count).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
        let ports: Vec<_> = held.into_iter().map(|it| it.local_addr().unwrap().port()).collect();
        let mut nats = Nats { servers: Vec::new(), ports, directory: tempfile::tempdir().unwrap() };
        let routes = nats.ports[count..].iter().map(|port| format!("nats://127.0.0.1:{port}"));
        let routes: Vec<_> = routes.collect();
        for index in 0..count {
            let (port, store) = (nats.ports[index], nats.store(index));
            let mut text = format!(
                "server_name: {name}{index}\nlisten: 127.0.0.1:{port}\njetstream {{ store_dir: {store:?}{domain} }}\n{settings}\n"
            );
            if count > 1 {
                let port = nats.ports[count + index];
                text += &format!(
                    "cluster {{ name: test, listen: 127.0.0.1:{port}, routes: {routes:?} }}"
                );
            }
            std::fs::write(store.with_extension("conf"), text).unwrap();
            nats.servers.push(nats.spawn(index));
        }
        nats
    }

    pub fn address(&self, index: usize) -> String {
        format!("127.0.0.1:{}", self.ports[index % self.servers.len()])
    }

    pub fn url(&self, index: usize) -> String {
        format!("nats://{}", self.address(index))
    }

    pub fn store(&self, index: usize) -> std::path::PathBuf {
        self.directory.path().join(index.to_string())
    }

    pub fn kill(&mut self, index: usize) {
        self.servers[index].signal(Signal::KILL);
        self.servers[index].finish();
    }

    /// Unlike a kill, this leaves all that it has acknowledged on the disk.
    pub fn stop(&mut self, index: usize) {
        self.servers[index].signal(Signal::INT);
        self.servers[index].finish();
    }

    /// Has a server take up a change to its configuration.
    pub fn reconfigure(&mut self, index: usize, from: &str, to: &str) {
        let path = self.store(index).with_extension("conf");
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
        self.servers[index].signal(Signal::HUP);
    }

    pub fn restart(&mut self, index: usize) {
        self.servers[index] = self.spawn(index);
    }

    fn spawn(&self, index: usize) -> Process {
        let mut command = Command::new(program());
        command.arg("--config").arg(self.store(index).with_extension("conf"));
        let server = Process::start(command);
        server.wait_for_stderr("Server is ready");
        server
    }
}
