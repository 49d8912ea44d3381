//! The `ros2msg` form of a definition: a type's `.msg` file, and then those of all that it uses.

use std::path::PathBuf;

use flowhub::wire::qos::MAX_SCHEMA_BYTES;

use crate::names::is_token;

/// `text_of` takes names in the form `package/Type`.
pub fn assemble(type_name: &str, text_of: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (mut names, mut whole, mut done) = (vec![short_name(type_name)], String::new(), 0);
    while let Some(name) = names.get(done).cloned() {
        let text = text_of(&name)?;
        if done > 0 {
            whole += &format!("\n{}\nMSG: {name}\n", "=".repeat(80));
        }
        whole += &text;
        if whole.len() > MAX_SCHEMA_BYTES {
            return None;
        }
        let (package, _) = name.split_once('/')?;
        for used in text.lines().filter_map(|line| used_type(line, package)) {
            if !names.contains(&used) {
                names.push(used);
            }
        }
        done += 1;
    }
    Some(whole)
}

/// `package/msg/Type` as `package/Type`.
pub fn short_name(type_name: &str) -> String {
    let package = type_name.split('/').next().unwrap_or_default();
    format!("{package}/{}", crate::names::last_segment(type_name))
}

/// From the packages under these prefixes. An action's feedback has no file of its own.
pub fn installed(prefixes: &[PathBuf], name: &str) -> Option<String> {
    let (package, name) = name.split_once('/').filter(|it| is_token(it.0) && is_token(it.1))?;
    let read = |file: String| {
        let path = |prefix: &PathBuf| prefix.join("share").join(package).join(&file);
        let bytes = prefixes.iter().find_map(|prefix| std::fs::read(path(prefix)).ok())?;
        Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    };
    if let Some(action) = name.strip_suffix("_FeedbackMessage") {
        Some(format!("unique_identifier_msgs/UUID goal_id\n{package}/{action}_Feedback feedback\n"))
    } else if let Some(action) = name.strip_suffix("_Feedback") {
        let text = read(format!("action/{action}.action"))?;
        let lines: Vec<_> = text.lines().collect();
        Some(lines.split(|line| line.trim() == "---").nth(2)?.join("\n"))
    } else {
        read(format!("msg/{name}.msg"))
    }
}

/// The message type of the field on this line. Built-in types have no capital.
fn used_type(line: &str, package: &str) -> Option<String> {
    let name = line.trim_start().split(['#', '[', ' ', '\t']).next()?;
    match name.contains('/') {
        true => Some(short_name(name)),
        false => name.starts_with(char::is_uppercase).then(|| format!("{package}/{name}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn definition(type_name: &str, files: &[(&str, &str)]) -> Option<String> {
        let prefix = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = prefix.path().join("share").join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let prefixes = ["/nowhere".into(), prefix.path().into()];
        let whole = assemble(type_name, |name| installed(&prefixes, name))?;
        Some(whole.replace(&format!("\n{}\n", "=".repeat(80)), "|"))
    }

    #[test]
    fn each_used_type_follows_once() {
        let text = "# Not b/Type\r\n  B[<=3] x # C\r\nb/C\ty\r\nstring<=5 S=A/B";
        let files = [("a/msg/A.msg", text), ("a/msg/B.msg", "b/C[] c"), ("b/msg/C.msg", "int8 i")];
        let whole = format!("{text}|MSG: a/B\nb/C[] c|MSG: b/C\nint8 i");
        assert_eq!(definition("a/msg/A", &files), Some(whole));
        assert_eq!(definition("a/msg/A", &files[..2]), None);
    }

    #[test]
    fn feedback_comes_from_the_action() {
        let files = [
            ("a/action/Go.action", "int8 goal\n---\nint8 result\n---\nint8 left\n"),
            ("unique_identifier_msgs/msg/UUID.msg", "uint8[16] uuid"),
        ];
        let whole = definition("a/action/Go_FeedbackMessage", &files).unwrap();
        assert!(whole.ends_with("uint8[16] uuid|MSG: a/Go_Feedback\nint8 left"), "{whole}");
    }
}
