//! The compatibility matrix: each client, Kafka version and throttling level. `docs/reference/clients.md` describes the method.

mod consume;
mod fixture;
mod level;
mod produce;
mod result;
pub mod table;

use std::thread;

pub use level::ThrottleLevel;
pub use result::CaseResult;

use crate::{Client, Cluster, KafkaVersion};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Produce(Client),
    Consume(Client),
    Share,
    Streams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TestCase {
    pub kafka: KafkaVersion,
    pub level: ThrottleLevel,
    pub workload: Workload,
}

impl TestCase {
    pub fn list_cases(kafka: KafkaVersion, level: ThrottleLevel) -> Vec<Self> {
        let clients =
            Client::MATRIX.into_iter().flat_map(|client| [Workload::Produce(client), Workload::Consume(client)]);
        // Older brokers have no share groups, and a deep debt exceeds the transaction timeout.
        let share = (kafka == KafkaVersion::V4_4).then_some(Workload::Share);
        let streams = (level != ThrottleLevel::DeepDebt).then_some(Workload::Streams);
        clients.chain(share).chain(streams).map(|workload| Self { kafka, level, workload }).collect()
    }

    fn run_case(self, cluster: &Cluster) -> CaseResult {
        match self.workload {
            Workload::Produce(client) => produce::run_case(cluster, self.level, client),
            Workload::Consume(client) => consume::run_group_consumer(cluster, self.level, client),
            Workload::Share => consume::run_share_consumer(cluster, self.level),
            Workload::Streams => consume::run_streams(cluster, self.level),
        }
    }
}

/// Runs `cases` concurrently on broker 1, since they mostly wait. A panic counts as a failure of its case.
pub fn run_cases(cluster: &Cluster, cases: Vec<TestCase>) -> Vec<(TestCase, CaseResult)> {
    crate::toolchain::install_all();
    thread::scope(|scope| {
        let running: Vec<_> =
            cases.into_iter().map(|case| (case, scope.spawn(move || case.run_case(cluster)))).collect();
        let finished = running.into_iter().map(|(case, thread)| {
            let result = thread.join().unwrap_or_else(|_| CaseResult::new_unfinished());
            eprintln!("{case:?}: {:?}", result.failures);
            (case, result)
        });
        finished.collect()
    })
}
