//! The configuration file, its mistakes, and what overrides it.

use std::time::Duration;

use flowhub::config::{ConfigFile, DEFAULT_TEXT};
use flowhub_test_support::process::{Process, connect};

use crate::Site;

fn settings(text: &str) -> String {
    format!("{:?}", ConfigFile::parse(text).unwrap().engine())
}

/// With the examples turned on.
pub fn every_setting() -> String {
    let lines = DEFAULT_TEXT.lines().filter(|line| !line.starts_with("# ") && *line != "#");
    lines.map(|line| format!("{}\n", line.trim_start_matches('#'))).collect()
}

#[test]
fn the_printed_default_is_valid_and_changes_nothing() {
    let site = Site::new();
    let printed = site.run("config default").success();
    site.write("default.toml", &printed);
    assert_eq!(site.run("config check default.toml").success(), "default.toml is valid\n");
    assert_eq!(settings(&printed), settings(""));
    assert_ne!(settings(&every_setting()), settings(""));
}

#[test]
fn a_mistake_gives_its_line_and_a_suggestion() {
    let access = "[[access]]\nnames = '/a/**'\n";
    for (text, line, advice) in [
        ("io = 'auto'\nlisen = '0.0.0.0:1'", 2, "did you mean `listen`?"),
        ("\n[limts]\nflows = 1", 2, "did you mean `limits`?"),
        ("[timers]\n\nshards = 2", 3, "above the first [table]"),
        ("heartbeat = '1s'", 1, "under [timers]"),
        ("io = 'io_uring'", 1, "uring"),
        ("listen = '0.0.0.0'", 1, "an IP address and a port"),
        ("listen = 0.0.0.0:6470", 1, "in quotes"),
        ("listen = “0.0.0.0:6470”", 1, "straight quotes"),
        ("shards = 1\nshards = 2", 2, "keep one"),
        ("\nshards = 0", 2, "1 to 64"),
        ("shards = '2'", 1, "a whole number"),
        ("shards = 3\ncpus = [0, 1]", 1, "give each a CPU"),
        ("cpus = '3-1'", 1, "2-5,8"),
        ("cpus = '0-99999999999'", 1, "1 to 64"),
        ("busy_poll = 'yes'", 1, "true or false"),
        ("[timers]\nheartbeat = 500", 2, "with its unit"),
        ("[timers]\nheartbeat = 500ms", 2, "in quotes"),
        ("\n[timers]\nheartbeat = '1s'", 2, "at least twice the heartbeat"),
        ("[limits]\nretained_bytes = '10Mb'", 2, "64MiB"),
        ("[limits]\n\nconnections = 0", 3, "1 or more"),
        ("[[limits]]\nflows = 5", 1, "write [limits]"),
        ("[access]\nnames = '/a'", 1, "write [[access]]"),
        ("\n[[access]]\nallow = 'call'", 2, "needs the key `names`"),
        (access, 1, "does nothing"),
        (&format!("{access}allow = [\n'call',\n'subscibe',\n]"), 5, "did you mean `subscribe`?"),
        (&format!("{access}allow = 'call'\nwho = []"), 4, "list 1 to 1024"),
        (&format!("{access}allow = 'call'\nwho = '/amr-7'"), 4, "such as amr-*"),
        (&format!("{access}allow = 'call'\nrole = 'Robots'"), 4, "did you mean `robot`?"),
        (&format!("{access}allow = 'call'\ndeny = 'call'"), 4, "keep one"),
        ("[[qos]]\nnames = '**/cmd_vel'", 2, "must start with /"),
        ("[[qos]]\nnames = '/amr-*/scan'", 2, "whole segments"),
        ("[[qos]]\nnames = '/a'\n[[qos]]\nnames = '/b'\nmax_rate_hz = 0", 5, "0.000001"),
        ("[[qos]]\nnames = '/a'\nclass = 'command'\nmax_ttl = '1m'", 4, "5s or less"),
        ("[[qos]]\nnames = '/a'\nttl = '1s'", 3, "did you mean `max_ttl`?"),
        ("[nats]\nurls = 'nats://me:secret@host'", 2, "urls: text in quotes does not fit"),
        ("[r2r]\n\nnode_id = 5000", 3, "1 to 1023"),
        ("[[quota]]\nbytes_per_second = 0", 2, "or leave it out"),
    ] {
        let mistake = ConfigFile::parse(text).unwrap_err();
        assert!(mistake.line == line && mistake.problem.contains(advice), "{text}\n{mistake}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let clean = every_setting();
    assert_eq!(settings(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))), settings(&clean));
    let site = Site::new();
    site.write("wide.toml", b"\xff\xfei\0o\0");
    site.run("config check wide.toml").fails_with(&["save it as UTF-8"]);
}

#[test]
fn a_bad_file_stops_check_and_serve_alike_and_makes_no_state() {
    let site = Site::new();
    site.write("bad.toml", "[timers]\nhartbeat = '1s'\n");
    for words in
        ["config check bad.toml", "config check --config bad.toml", "serve --config bad.toml"]
    {
        site.run(words).fails_with(&["bad.toml, line 2", "`heartbeat`"]);
    }
    site.run("serve --config absent.toml").fails_with(&["absent.toml", "config default"]);
    assert!(!site.path("state").exists());
}

#[test]
fn check_warns_of_what_this_machine_lacks() {
    let site = Site::new();
    site.write("flowhub.toml", "cpus = '1023'\n[http]\ntoken_file = 'token'\n");
    let outcome = site.run("config check flowhub.toml");
    assert!(outcome.success().contains("is valid"));
    assert!(outcome.stderr.contains("cpus lists 1023") && outcome.stderr.contains("token_file"));
    site.write("flowhub.toml", "[http]\ntoken_file = 'token'\n");
    site.write("token", "known-to-prometheus");
    assert_eq!(site.run("config check flowhub.toml").stderr, "");
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let site = Site::new();
    site.write("flowhub.toml", "listen = '127.0.0.1:0'\nshards = 1\nio = 'portable'");
    for (words, variable, shards) in
        [("serve", None, 1), ("serve", Some("2"), 2), ("serve --shards 3", Some("2"), 3)]
    {
        let mut command = site.command(&site.path("state"), words);
        command
            .env("FLOWHUB_CONFIG", "flowhub.toml")
            .envs(variable.map(|it| ("FLOWHUB_SHARDS", it)));
        let hub = Process::start(command);
        hub.wait_for_stderr("listening on");
        let stats: serde_json::Value =
            serde_json::from_str(&site.run("stats --json").success()).unwrap();
        assert_eq!(stats["shards"].as_array().unwrap().len(), shards);
        assert_eq!(stats["io"], "portable");
    }
}

#[test]
fn shards_run_on_the_listed_cpus() {
    let (site, cpu) = (Site::new(), *flowhub::engine::cpu::allowed().unwrap().last().unwrap());
    let file = site.write("flowhub.toml", format!("cpus = [{cpu}]"));
    let stats = crate::HubProcess::start(&["--config", &file]).stats();
    let cpus: Vec<_> = stats["shards"].as_array().unwrap().iter().map(|it| &it["cpu"]).collect();
    assert_eq!(cpus, [cpu]);
    site.run("serve --listen 127.0.0.1:0 --cpus 100000").fails_with(&["may use only the CPUs"]);
}

#[test]
fn limits_and_timers_reach_the_hub() {
    let text = "[timers]\nclosed_after = '1m'\n[limits]\npublications_per_connection = 1";
    let timers = ConfigFile::parse(text).unwrap().engine().hub.timers;
    assert_eq!(Duration::from_millis(timers.closed_after_ms.into()), Duration::from_secs(60));
    let hub = Site::new().hub(text);
    let client = connect(&hub.operator());
    let _first = client.publisher("/a", flowhub::Qos::telemetry()).unwrap();
    let error = client.publisher("/b", flowhub::Qos::telemetry()).err().unwrap();
    assert!(error.to_string().contains("at most 1 publications"), "{error}");
}
