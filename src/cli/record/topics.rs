//! The topic that each flow has in the file, and whether ROS 2 can play the result.

use std::sync::Arc;

use crate::FlowInfo;
use crate::recording::ros2;

pub enum Topics {
    Legal(ros2::Topics),
    /// Each is its flow's name.
    Plain {
        has_ros2: bool,
        /// The first thing that would keep ROS 2 from playing the file.
        obstacle: Option<String>,
    },
}

impl Topics {
    pub fn new(is_ros2: bool) -> Topics {
        match is_ros2 {
            true => Topics::Legal(ros2::Topics::default()),
            false => Topics::Plain { has_ros2: false, obstacle: None },
        }
    }

    pub fn of(&mut self, FlowInfo { name, schema, .. }: &FlowInfo) -> Arc<str> {
        match self {
            Topics::Legal(topics) => topics.of(name, schema.as_ref().map_or("", |it| &it.name)),
            Topics::Plain { has_ros2, obstacle } => {
                let is_ros2 = ros2::is_message(schema.as_deref());
                *has_ros2 |= is_ros2;
                if !is_ros2 {
                    obstacle.get_or_insert_with(|| format!("{name} is not a ROS 2 topic"));
                } else if ros2::legal_topic(name) != **name {
                    obstacle.get_or_insert_with(|| format!("ROS allows no name such as {name}"));
                }
                name.clone()
            }
        }
    }

    pub fn note(&self) -> Option<String> {
        let Topics::Plain { has_ros2: true, obstacle: Some(obstacle) } = self else { return None };
        Some(format!(
            "`ros2 bag play` will refuse this recording, since {obstacle}; --ros2 writes one that it takes"
        ))
    }
}
