//! Rosters, listing identities, and replacing a key.

use flowhub::identity::roster;
use flowhub::{Client, Credential, Event, Farewell, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, connect, eventually};
use serde_json::Value;

use crate::Site;

fn listed(outcome: &crate::Outcome) -> Vec<String> {
    let rows: Vec<Value> = serde_json::from_str(&outcome.success()).unwrap();
    let revoked = |row: &Value| if row["revoked"] == true { " revoked" } else { "" };
    let describe = |row: &Value| format!("{} {}{}", row["name"], row["role"], revoked(row));
    rows.iter().map(|row| describe(row).replace('"', "")).collect()
}

#[test]
fn a_roster_reads_the_same_however_it_was_saved() {
    for text in [
        "name,role\namr-1,robot\nwall,observer\n",
        "\u{feff}Name;Role\r\namr-1;Robot\r\n;\r\nwall;OBSERVER",
        "sep=;\nRobots;;\nExported 1 March;;\n\nID;Robot name;Role\n1;amr-1;robot\n2;wall;observer",
        "\"role\"\t\"notes\"\t\"name\"\nrobot\t\"two\nlines, here\"\t amr-1 \nobserver\t\twall\n",
        ",Robot,Role\n,amr-1,robot\n,Robot,Role\n# spare\n,wall,observer\n",
        "amr-1,robot\nwall,observer\n",
        "#,name,role\n1,amr-1,robot\n# 2,amr-2,robot\n#,,\n3,wall,observer\n",
        ",Robot,Role\n,amr-1,robot\n# ,amr-2,robot\n,wall,observer\n",
        "#\n# Dock 2\n#\namr-1,robot\nwall,observer\n",
        "Asset,name,role\n#N/A,amr-1,robot\n#REF!,wall,observer\n",
        "name,role\namr-1,robot\n#amr-2,robot\nwall,observer\n",
    ] {
        let rows =
            roster::parse(text.as_bytes()).unwrap_or_else(|error| panic!("{text}: {error}")).rows;
        let rows: Vec<_> = rows.iter().map(|row| (&*row.name, row.role.unwrap())).collect();
        assert_eq!(rows, [("amr-1", Role::Robot), ("wall", Role::Observer)], "{text}");
    }
    for text in ["amr-1\n007\n", "Robots\n\nname\namr-1\n'007", "name,site\namr-1,A\n=\"007\",B"] {
        let names: Vec<_> =
            roster::parse(text.as_bytes()).unwrap().rows.into_iter().map(|it| it.name).collect();
        assert_eq!(names, ["amr-1", "007"], "{text}");
    }
}

#[test]
fn a_doubtful_roster_is_refused_with_its_line() {
    for (text, cause) in [
        ("Vehicle\namr-1\n", "no column is headed `name`"),
        ("role\nrobot\nobserver\n", "no column is headed `name`"),
        ("name\n", "lists no one"),
        ("name\namr-1\n\nAMR-1\n", "line 4: AMR-1 is also on line 2"),
        ("name\nAMR 1\n", "line 2: \"AMR 1\": a name cannot contain ' '"),
        ("name\n../x\n", "cannot contain '/'"),
        ("name\namr-*\n", "cannot contain '*'"),
        ("name,role\namr-1,admin\n", "line 2: \"admin\": a role is"),
        ("name,role\n,robot\n", "line 2: the name is missing"),
        ("name,cost\namr-1,5\nTotal,5\n", "line 3: \"Total\" reads as"),
        ("amr-1,robot\nname,role\ntug-1,robot\n", "line 1: this row is above the header"),
        ("name,notes\namr-1,\"open\namr-2,x\n", "line 2: a quote is never closed"),
        ("Asset,name\n101,amr-1\n#102,amr-2\n", "line 3: the first cell starts with #"),
        ("name,role\nAMRs,\namr-1,robot\n", "line 2: \"AMRs\" reads as the title of a section"),
        ("name,role,robots\nacme,operator,a-1,a-2\n", "line 2: a cell has no heading"),
        ("acme,operator,a-*\n", "line 1: a cell has no heading"),
        ("name,role,scope\nacme,operator,/a-1\n", "line 2: \"/a-1\" names no robots"),
        ("name\namr-1\n#N/A\n", "line 3: \"#N/A\""),
        ("n\0a\0m\0e\0", "CSV UTF-8"),
    ] {
        let error = roster::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn hundreds_are_enrolled_into_a_running_hub_and_the_sheet_can_grow() {
    let (site, hub) = (Site::new(), HubProcess::start(&["--shards", "1"]));
    let run = |words: &str| site.run_on(hub.directory.path(), words);
    let robots: String = (1..=200).map(|number| format!("amr-{number},\n")).collect();
    site.write("fleet.csv", format!("name,role\n{robots}wall,observer\n"));
    let said = run("enroll --csv fleet.csv --out keys").success();
    assert!(said.starts_with("enrolled 200 robots, 1 observer in keys"), "{said}");
    assert_eq!(
        connect(&Credential::load(site.path("keys/amr-200.toml")).unwrap()).name(),
        "amr-200"
    );

    run("revoke amr-2").success();
    site.write("fleet.csv", format!("name,role\n{robots}tug,\n"));
    let again = run("enroll --csv fleet.csv --out keys");
    assert!(again.success().starts_with("enrolled 1 robot in keys"));
    assert!(again.stderr.contains("199") && again.stderr.contains("amr-2 stays revoked"));
    assert_eq!(listed(&run("identities --json")).len(), 203);
    assert_eq!(listed(&run("identities amr-2 --json")), ["amr-2 robot revoked"]);
    assert_eq!(listed(&run("identities --role observer --json")), ["wall observer"]);
    site.write("fleet.csv", "name,role\nnew,robot\nwall,operator\n");
    run("enroll --csv fleet.csv --out keys").fails_with(&["line 3", "enrolled as observer"]);
}

#[test]
fn a_file_in_the_way_enrolls_no_one_and_is_kept() {
    let site = Site::new();
    site.write("fleet.csv", "amr-1\namr-2\n");
    site.write("amr-2.toml", "precious");
    site.run("enroll --csv fleet.csv --out .").fails_with(&["amr-2.toml", "already exists"]);
    assert_eq!(listed(&site.run("identities --json")), ["operator operator"]);
    assert!(!site.path("amr-1.toml").exists());
    assert_eq!(std::fs::read_to_string(site.path("amr-2.toml")).unwrap(), "precious");
    site.run("enroll fleet.csv --out keys").fails_with(&["--csv"]);
}

#[test]
fn a_new_key_cuts_off_the_old_one_and_keeps_the_role() {
    let (site, hub) = (Site::new(), HubProcess::start(&["--shards", "1"]));
    let run = |words: &str| site.run_on(hub.directory.path(), words);
    run("enroll wall --role observer --out old.toml").success();
    let old = Credential::load(site.path("old.toml")).unwrap();
    run("rekey wall --out old.toml").fails_with(&["already exists"]);
    run("rekey wal --out new.toml").fails_with(&["not enrolled"]);
    let client = connect(&old);

    run("rekey wall --out new.toml").success();
    let revoked = Event::Disconnected(Farewell::Revoked);
    eventually("the cut", || client.try_next_event().filter(|event| *event == revoked));
    assert!(Client::start(&old).unwrap().wait_connected(PATIENCE).is_err());
    connect(&Credential::load(site.path("new.toml")).unwrap());
    assert_eq!(listed(&run("identities wall --json")), ["wall observer"]);
    assert_eq!(
        listed(&run("identities wall --all --json")),
        ["wall observer", "wall observer revoked"]
    );
}

#[test]
fn a_row_wider_than_any_sheet_is_refused_before_it_is_read() {
    for row in [",".repeat(31 << 20), "\"\n\";".repeat(20_000), "\t".repeat(16_384)] {
        let text = format!("name\n{row}");
        let used = allocation_counter::measure(|| {
            let error = roster::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains("over the limit of 16,384 columns"), "{error}");
        });
        assert!(used.bytes_max < 1 << 20, "{used:?}");
    }
    let widest = format!("name{0}\namr-1{0}\n", ",".repeat(16_383));
    assert_eq!(roster::parse(widest.as_bytes()).unwrap().rows.len(), 1);
}
