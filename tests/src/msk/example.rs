//! AWS's published example of multi-tenancy on MSK: one producer and two consumers, all unmodified
//! Java clients, with quotas on their assumed-role sessions.

use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use crate::greedy::create_filled_topic;
use crate::{
    Client, ClientJob, ConsumerReport, Listener, Msk, ProducerReport, Role, RunningClient, Weir, generate_unique_name,
};

pub struct ExampleApp {
    pub name: &'static str,
    role: &'static str,
    pub quota: u64,
}

pub const EXAMPLE_APPS: [ExampleApp; 3] = [
    ExampleApp { name: "producerapp-1", role: "Topic-B-Write-Role", quota: 1024 },
    ExampleApp { name: "consumerapp-1", role: "Topic-B-Read-Role", quota: 5120 },
    ExampleApp { name: "consumerapp-2", role: "Topic-B-Read-Role", quota: 1024 },
];

impl ExampleApp {
    pub fn client_id(&self) -> String {
        format!("this-is-me-{}", self.name)
    }

    pub fn role(&self) -> Role {
        Role::new(self.role)
    }

    pub fn session_name(&self) -> String {
        format!("this-is-{}-role-session", self.name)
    }

    pub fn arn(&self) -> String {
        self.role().session_arn(&self.session_name())
    }

    fn is_producer(&self) -> bool {
        self.name.starts_with("producer")
    }
}

/// Which process authenticates to the broker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topology {
    /// Each client authenticates with OAUTHBEARER through one shared proxy, which resolves its ARN by re-authentication.
    PassThrough,
    /// Each client has a sidecar proxy that authenticates for it.
    Sidecars,
}

pub struct MskExample {
    proxies: Vec<Weir>,
    producer: RunningClient<ProducerReport>,
    consumers: [RunningClient<ConsumerReport>; 2],
}

pub fn render_quota_config() -> String {
    let render_rule = |app: &ExampleApp| {
        let key = if app.is_producer() { "producer_byte_rate" } else { "consumer_byte_rate" };
        format!("[[quota]]\nuser = \"{}\"\nclient_id = \"{}\"\n{key} = {}\n", app.arn(), app.client_id(), app.quota)
    };
    EXAMPLE_APPS.each_ref().map(render_rule).join("\n")
}

impl MskExample {
    /// Uses [`Listener::StrictIam`], and needs no CreateDelegationToken. Returns when every client has transferred a record.
    pub fn start(msk: &Msk, topology: Topology) -> Self {
        // Without a backlog, the producer's rate would limit the consumers.
        let topic = create_filled_topic(msk.cluster(), &[1], 1_000_000, &[1]);
        let start_sidecar = |app: &ExampleApp| {
            let iam = format!(
                "upstream.iam = {{ role_arn = '{}', session_name = '{}' }}",
                app.role().arn(),
                app.session_name()
            );
            msk.plaintext_proxy_builder(Listener::StrictIam, &format!("{iam}\n{}", render_quota_config())).start()
        };
        let start_shared_proxy = || {
            let login = format!("upstream.login.role_arn = '{}'", Role::new("weir").arn());
            let config = format!("{login}\nidentity.ask_by_reauthentication = true\n{}", render_quota_config());
            msk.proxy_builder(Listener::StrictIam, &config).start()
        };
        msk.warm_up_iam();
        let proxies = match topology {
            Topology::PassThrough => vec![start_shared_proxy()],
            Topology::Sidecars => EXAMPLE_APPS.iter().map(start_sidecar).collect(),
        };
        let address = |index: usize| proxies[index % proxies.len()].bootstrap();
        let producer =
            Client::Java.build_produce_job(address(0), &topic, "example").record_size(70).with_blocking_sends();
        let mut producer = spawn_client(producer, &EXAMPLE_APPS[0], msk, topology);
        let mut consumers = [1, 2].map(|index| {
            let job = Client::Java
                .build_consume_job(address(index), &topic, "example")
                .group(&generate_unique_name(EXAMPLE_APPS[index].name));
            spawn_client(job, &EXAMPLE_APPS[index], msk, topology)
        });
        producer.wait_for_records(1);
        consumers.iter_mut().for_each(|consumer| consumer.wait_for_records(1));
        Self { proxies, producer, consumers }
    }

    /// Returns each client's rate on the wire, in bytes per second, over the next `duration`.
    pub fn measure_rates(&self, duration: Duration) -> [f64; 3] {
        let read_charged_bytes = || {
            [0, 1, 2].map(|index| {
                let (app, metrics) = (&EXAMPLE_APPS[index], self.proxies[index % self.proxies.len()].scrape_metrics());
                metrics.sum_samples("weir_bytes_total", &[("user", &app.arn()), ("client_id", &app.client_id())])
            })
        };
        let (start, before) = (Instant::now(), read_charged_bytes());
        thread::sleep(duration);
        let (after, seconds) = (read_charged_bytes(), start.elapsed().as_secs_f64());
        [0, 1, 2].map(|index| (after[index] - before[index]) / seconds)
    }

    /// Returns the bytes of record values acknowledged to, or delivered to, each client.
    pub fn record_bytes(&self) -> [u64; 3] {
        [self.producer.byte_count(), self.consumers[0].byte_count(), self.consumers[1].byte_count()]
    }

    pub fn stop_clients(mut self) -> (ProducerReport, [ConsumerReport; 2]) {
        (self.producer.stop_client(), self.consumers.each_mut().map(RunningClient::stop_client))
    }
}

fn spawn_client<R: DeserializeOwned>(
    job: ClientJob<R>,
    app: &ExampleApp,
    msk: &Msk,
    topology: Topology,
) -> RunningClient<R> {
    let job = job.client_id(&app.client_id());
    match topology {
        Topology::PassThrough => {
            job.with_tls(msk.authority()).with_iam_oauth(msk.sts(), &app.role(), &app.session_name()).spawn_client()
        }
        Topology::Sidecars => job.spawn_client(),
    }
}
