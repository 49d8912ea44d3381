//! A rule that misses a client only by case is a mistake, whichever of the two came first.

use flowhub::Role;
use flowhub_test_support::process::Signal;

use crate::Site;

const DENY: &str = "names = '/**'\ndeny = 'publish'";

#[test]
fn check_and_serve_refuse_a_rule_that_misses_by_case() {
    let site = Site::new();
    for (name, out) in [("acme", "a"), ("amr-1", "b"), ("load-*", "c"), ("Tug", "d"), ("tug", "e")]
    {
        site.run(&format!("enroll {name} --out {out}")).success();
    }
    for (text, line, suggestion) in [
        (&*format!("[[access]]\nwho = 'Acme'\n{DENY}"), 2, "acme"),
        (&format!("[[access]]\nwho = ['tug', 'AMR-*']\n{DENY}"), 2, "amr-*"),
        ("[[access]]\ndeny = 'subscribe'\nnames = '/Amr-1/camera/**'", 3, "amr-1"),
        ("[[access]]\ndeny = 'subscribe'\nnames = '/presence/ACME'", 3, "acme"),
        ("[[access]]\ndeny = 'call'\nnames = '/Hub/**'", 3, "hub"),
        ("[[qos]]\nnames = '/AMR-1/arm'\nclass = 'command'", 2, "amr-1"),
        ("[[quota]]\nwho = 'Load-Seven'\nflows = 5", 2, "load-Seven"),
    ] {
        site.write("hub.toml", text);
        let parts = [format!("hub.toml, line {line}"), format!("did you mean `{suggestion}`?")];
        site.run("config check hub.toml").fails_with(&[&parts[0], &parts[1]]);
    }
    site.run("serve --listen 127.0.0.1:0 --config hub.toml").fails_with(&["`load-Seven`"]);

    let names = "['Tug', 'tug', 'load-7', 'lo*', 'Later']";
    site.write("hub.toml", format!("[[qos]]\nwho = {names}\nnames = ['/*/Acme', '~/ACME']"));
    site.run("config check hub.toml").success();
}

#[test]
fn a_reload_and_a_later_enrolment_are_refused_too() {
    let site = Site::new();
    let mut hub = site.hub(&format!("[[access]]\nwho = 'Acme'\n{DENY}"));
    let state = hub.directory.path().to_owned();
    site.write("roster.csv", "name\namr-1\nACME\n");
    for words in ["enroll acme --out a", "enroll ac* --out a", "enroll --csv roster.csv --out all"]
    {
        site.run_on(&state, words).fails_with(&["access[1].who has `Acme`", "only by case"]);
    }
    site.run_on(&state, "enroll Acme --role operator --out a").success();

    hub.state().enroll("desk", Role::Operator).unwrap();
    site.write("flowhub.toml", format!("[[access]]\nwho = 'Desk'\n{DENY}"));
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr("did you mean `desk`?");
    site.run_on(&state, "pub /a/b x --credential a").fails_with(&["access rule 1 denies it"]);
}
