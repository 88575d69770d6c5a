//! A topic, as requests identify it.

use kafka_protocol::messages::TopicName;
use uuid::Uuid;

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
    pub partitions: i32,
}

impl Topic {
    pub fn to_wire_name(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }
}
