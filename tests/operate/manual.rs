//! The printed default and the manual keep up with the settings.

use flowhub::config::ConfigFile;

use crate::config::every_setting;

#[test]
fn every_key_is_in_the_printed_default_and_in_the_manual() {
    let (all, manual) = (every_setting(), include_str!("../../docs/configuration.md"));
    let tables = all.split("\n[").enumerate().map(|(index, table)| match index {
        0 => (String::new(), table),
        _ => (format!("[{}\n", table.lines().next().unwrap()), table),
    });
    for (header, table) in tables {
        // The error for an unknown key lists the known ones.
        let problem = ConfigFile::parse(&format!("{header}zzzz = 1")).unwrap_err().problem;
        for key in problem.split_once("use one of ").unwrap().1.split(", ") {
            let is_table = all.contains(&format!("{key}]"));
            assert!(
                is_table || table.contains(&format!("\n{key} = ")) || table.starts_with(key),
                "{header}{key}"
            );
            let forms = [format!("`{key}`"), format!("{key}]")];
            assert!(forms.iter().any(|form| manual.contains(form)), "the manual lacks {key}");
        }
    }
}

#[test]
fn the_manuals_examples_are_valid() {
    let manuals =
        [include_str!("../../docs/configuration.md"), include_str!("../../docs/operations.md")];
    let examples: Vec<_> =
        manuals.iter().flat_map(|page| page.split("```toml\n").skip(1)).collect();
    assert!(examples.len() >= 4);
    for example in examples {
        let example = example.split_once("```").unwrap().0;
        ConfigFile::parse(example).unwrap_or_else(|mistake| panic!("{mistake} in\n{example}"));
    }
}

#[test]
fn the_table_of_limits_has_each_default() {
    let page = include_str!("../../docs/limits.md");
    let row = |key: &str| {
        let row = page.lines().find(|row| row.contains(&format!("`{key}`")));
        row.unwrap_or_else(|| panic!("no row for {key}")).replace([',', ' '], "")
    };
    let default: toml::Table = flowhub::config::DEFAULT_TEXT.parse().unwrap();
    for (key, value) in default["limits"].as_table().unwrap() {
        let cell = format!("|{}|", value.to_string().replace('"', ""));
        assert!(row(&format!("limits.{key}")).contains(&cell), "{key} is {value}");
    }
    let [robot, other] = [flowhub::Role::Robot, flowhub::Role::Operator]
        .map(|role| ConfigFile::default().rules().quota(("any", role)));
    assert!(row("quota.flows").contains(&format!("|{};{}|", robot.flows, other.flows)));
    let megabytes = robot.bytes_per_second.unwrap() / 1_000_000;
    assert!(row("quota.bytes_per_second").contains(&format!("|{megabytes}MB;none|")));
    let connections = format!("|{};{}|", robot.connections, other.connections);
    assert!(row("quota.connections").contains(&connections));
}
