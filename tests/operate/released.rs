//! The files that a released build stored still open. `released/make.sh` wrote them.

use std::process::Command;

use flowhub_test_support::process::Process;

use crate::Site;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operate/released/0.1.0");

fn copy_of_the_files() -> Site {
    let (site, mut copy) = (Site::new(), Command::new("cp"));
    copy.args(["-RT", FILES]).arg(site.path(""));
    Process::start(copy).finish().success();
    site
}

/// Serves the site's state directory, and finds in it all that was stored.
fn assert_whole(site: &Site) {
    let serve = "serve --listen 127.0.0.1:0 --r2r 127.0.0.1:0 --shards 1";
    let hub = Process::start(site.command(&site.path("state"), serve));
    let after = |marker: &str| {
        hub.wait_for_stderr(marker);
        let log = hub.stderr();
        log.split_once(marker).unwrap().1.split([',', ' ', '\n']).next().unwrap().to_owned()
    };
    let (address, node) = (after("listening on "), after(" is at "));

    site.run(&format!("ping --hub {address} --credential amr-7.toml")).success();
    site.run(&format!("ping --hub {address} --credential gone.toml")).fails_with(&["revoked"]);
    site.run("limit amr-7 --expires 1d").success();
    site.run("enroll acme --role operator --robots amr-* --out acme.toml").success();
    site.run("release amr-7 --credential acme.toml").fails_with(&["lifts only its own"]);
    assert!(site.run("hold").success().starts_with("amr-7 is held"));

    assert!(site.run("r2r alarms").success().contains("stuck"));
    let unit = format!("r2r unit --secret unit.toml --node {node} --commands");
    let mut unit = Process::start(site.command(&site.path("state"), &unit));
    unit.write("find lift\n");
    assert!(unit.finish().success().lines().last().unwrap().contains("16385"));

    let reader = Process::start(site.command(&site.path("state"), "sub /replay/** --count 1"));
    reader.wait_for_stderr("subscribed to");
    site.run("replay map.mcap").success();
    reader.wait_for_stdout("as released");
}

#[test]
fn a_released_state_directory_and_the_files_made_with_it_still_work() {
    assert_whole(&copy_of_the_files());
}

#[test]
fn a_released_backup_still_restores() {
    let site = copy_of_the_files();
    std::fs::remove_dir_all(site.path("state")).unwrap();
    site.run("restore hub.backup").success();
    assert_whole(&site);
}
