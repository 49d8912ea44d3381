//! Finding the control groups whose limits bind this process.

use std::path::Path;

/// A group's directory, relative to the root of the file system.
#[derive(Debug, PartialEq, Eq)]
pub enum Group {
    V1(String),
    V2(String),
}

/// The process's groups for `controller` and their ancestors, given `/proc/self/cgroup`.
pub fn groups<'a>(memberships: &'a str, controller: &'a str) -> impl Iterator<Item = Group> + 'a {
    let own = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    own.flat_map(move |(controllers, group)| {
        Path::new(group).ancestors().map(Path::display).filter_map(move |group| {
            if controllers.is_empty() {
                return Some(Group::V2(format!("sys/fs/cgroup{group}")));
            }
            let is_wanted = controllers.split(',').any(|listed| listed == controller);
            is_wanted.then(|| Group::V1(format!("sys/fs/cgroup/{controller}{group}")))
        })
    })
}
