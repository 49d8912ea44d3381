//! Rosters and secret files as people save them.

use std::os::unix::fs::PermissionsExt;

use flowhub::r2r::roster::{self, Row};
use flowhub::r2r::{Function, Id, Permission, Secret, SecretFile};
use flowhub_test_support::r2r::world::serial;

/// Puts serials in place of `$1` and `$2`.
fn parse(text: &str) -> Result<Vec<Row>, String> {
    let text = text.replace("$1", serial(1).as_str()).replace("$2", serial(2).as_str());
    roster::parse(text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn every_way_of_saving_a_roster_reads_the_same() {
    let row = |number, list| Row {
        serial: serial(number),
        functions: Function::parse_list(list).unwrap(),
        permission: None,
    };
    for text in [
        "serial,functions\n$1,\"lift,carry\"\n$2,\n",
        "\u{feff}Serial Number,Functions\r\n$1,lift;carry\r\n$2,\r\n,\r\n",
        "serial,functions\r$1,lift,carry\r$2",
        "serial;functions;\n$1;lift, carry;\n$2;;\n",
        "Fleet, 2026\n\nFUNCTIONS\tNotes\tSerial\n\"Lift\nCarry\"\tnew\t $1 \n\t\t$2\n",
        "sep=;\nserial;function 1;function 2\n'$1;carry;lift\n=\"$2\";;\n",
        "serial, functions\n$1, \"lift, carry\"\n# spare\n$2\n",
        "$1,lift,carry\n$2\n",
        "#,serial,functions\n1,$1,lift,carry\n#N/A,$2\n",
        "$1;lift;carry\n$2\n",
        "序列号,功能\n$1,lift、carry\n$2,\n",
    ] {
        assert_eq!(parse(text), Ok(vec![row(1, "carry,lift"), row(2, "")]), "{text:?}");
    }
    assert_eq!(parse("serial,permission\n$1, Read").unwrap()[0].permission, Some(Permission::Read));
}

#[test]
fn an_accent_is_the_same_function_however_it_is_encoded() {
    assert_eq!(parse("$1,E\u{301}lever").unwrap()[0].functions[0].as_str(), "\u{e9}lever");
}

#[test]
fn a_row_wider_than_any_sheet_is_refused() {
    let error = roster::parse(",".repeat(31 << 20).as_bytes()).unwrap_err().to_string();
    assert!(error.contains("line 1: the row is over the limit of 16,384 columns"), "{error}");
}

#[test]
fn a_bad_roster_names_the_line_and_the_remedy() {
    for (text, message) in [
        ("serial\r\n$1\r\n\r\n1.23457E+21\r\n", "line 4: \"1.23457E+21\" is not a serial"),
        ("serial\n1.23457E+21", "format the column as text"),
        ("serial\n$1\n$1", "line 3: TEST000000000000000001 is also on line 2"),
        ("serial,functions\n,lift", "line 2: the serial is missing"),
        ("serial,permission\n$1,admin", "none, read, write or full"),
        ("serial,functions,permission\n$1,lift,read,full", "past the header"),
        ("serial,functions\n$1,\"lift\n$2,carry\n", "line 2: a quote is never closed"),
        ("serial,abilities\n$1,lift", "no functions column"),
        ("tag,serial,functions\n1,$1\n#2,$2", "line 3: the first cell starts with #"),
        ("SHORT,lift\n$1,lift", "line 1"),
        ("serial,functions\n", "lists no unit"),
        ("s\0e\0r\0", "UTF-8"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(message), "{text:?}: {error}");
    }
}

#[test]
fn a_secret_file_is_private_is_never_overwritten_and_survives_an_editor() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("unit.toml");
    let file =
        SecretFile { serial: serial(1), node: Id::of_node(7).unwrap(), secret: Secret::generate() };
    file.write_new(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(file.write_new(&path).unwrap_err().to_string().contains("already exists"));
    assert_eq!(SecretFile::read(&path).unwrap(), file);

    let text = file.to_toml();
    assert_eq!(SecretFile::parse(&format!("\u{feff}{}", text.replace('\n', " \r\n"))), Ok(file));
    let secret = text.rsplit('"').nth(1).unwrap();
    let error = SecretFile::parse(text.trim_end().trim_end_matches('"')).unwrap_err();
    assert!(!error.contains(&secret[..8]) && !error.contains('\n'), "{error}");
}
