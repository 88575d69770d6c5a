//! A builder for a run of a real client.

use std::fmt::Display;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::security::{IAM_MODULE, OAUTH_MODULE, PLAIN_MODULE, SCRAM_MODULE, SecurityConfig, render_jaas_config};
use crate::{
    Certificate, CertificateAuthority, Client, ConsumerReport, ProducerReport, Role, RunningClient, ScramMechanism,
    Sts, Topic,
};

/// A run that produces the report `R`. It ends at its record limit, after its duration or on [`RunningClient::stop`],
/// whichever comes first.
#[must_use]
#[derive(Clone)]
pub struct ClientJob<R> {
    client: Client,
    security: SecurityConfig,
    args: Vec<String>,
    duration: Duration,
    report: PhantomData<R>,
}

pub type ProduceJob = ClientJob<ProducerReport>;
pub type ConsumeJob = ClientJob<ConsumerReport>;

impl<R: DeserializeOwned> ClientJob<R> {
    /// Sets a property of the client. The last value given wins.
    pub fn with_property(mut self, property: &str, value: impl Display) -> Self {
        self.args.extend(["-X".to_owned(), format!("{property}={value}")]);
        self
    }

    pub fn client_id(self, client_id: &str) -> Self {
        self.with_property("client.id", client_id)
    }

    /// A producer writes to `partitions` round-robin. Consumers without a group divide `partitions` among themselves.
    pub fn partitions(self, partitions: impl IntoIterator<Item = i32>) -> Self {
        let partitions: Vec<_> = partitions.into_iter().map(|partition| partition.to_string()).collect();
        self.with_option("partitions", partitions.join(","))
    }

    /// Ends the run when this many records are acknowledged or failed, or delivered excluding duplicates.
    pub fn max_records(self, max_records: u64) -> Self {
        self.with_option("records", max_records)
    }

    /// Ends the run `duration` after the client starts, even if requests are pending.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = duration;
        self.with_option("duration-ms", duration.as_millis())
    }

    pub fn duration_seconds(self, duration_seconds: u64) -> Self {
        self.duration(Duration::from_secs(duration_seconds))
    }

    pub fn spawn_client(self) -> RunningClient<R> {
        let name = format!("the {:?} driver ({})", self.client, self.args.join(" "));
        RunningClient::spawn(&name, self.client.build_command(&self.args).envs(self.security.env), self.duration)
    }

    #[track_caller]
    pub fn run_client(self) -> R {
        self.spawn_client().wait_for_report()
    }

    pub(crate) fn with_option(mut self, name: &str, value: impl Display) -> Self {
        self.args.extend([format!("--{name}"), value.to_string()]);
        self
    }

    /// Enables TLS with host name verification, trusting only `authority`.
    pub fn with_tls(mut self, authority: &CertificateAuthority) -> Self {
        self.security.has_tls = true;
        let file = authority.ca_file();
        match self.dialect() {
            PropertyDialect::Java => self
                .with_property("ssl.truststore.type", "PEM")
                .with_property("ssl.truststore.location", file.display()),
            PropertyDialect::Librdkafka => self.with_property("ssl.ca.location", file.display()),
        }
        .with_security_protocol()
    }

    /// Presents a client certificate. Requires [`Self::with_tls`].
    pub fn with_client_certificate(self, certificate: &Certificate) -> Self {
        let Certificate { cert_file, key_file, keystore_file: store_file, .. } = certificate;
        match self.dialect() {
            PropertyDialect::Java => self
                .with_property("ssl.keystore.type", "PEM")
                .with_property("ssl.keystore.location", store_file.display()),
            PropertyDialect::Librdkafka => self
                .with_property("ssl.certificate.location", cert_file.display())
                .with_property("ssl.key.location", key_file.display()),
        }
    }

    /// Every driver supports this login, without TLS.
    pub fn with_sasl_plain(self, user: &str, password: &str) -> Self {
        if !Client::ALL.contains(&self.client) {
            return self.with_property("sasl.plain.username", user).with_property("sasl.plain.password", password);
        }
        self.with_mechanism("PLAIN").with_password(PLAIN_MODULE, user, password)
    }

    pub fn with_sasl_scram(self, scram: ScramMechanism, user: &str, password: &str) -> Self {
        self.with_mechanism(scram.name()).with_password(SCRAM_MODULE, user, password)
    }

    /// Uses OAUTHBEARER with an unsigned JWT that the client creates for `subject`.
    pub fn with_unsecured_oauth(self, subject: &str) -> Self {
        let job = self.with_mechanism("OAUTHBEARER");
        match job.dialect() {
            PropertyDialect::Java => job.with_jaas_config(OAUTH_MODULE, &[("unsecuredLoginStringClaim_sub", subject)]),
            PropertyDialect::Librdkafka => job
                .with_property("enable.sasl.oauthbearer.unsecure.jwt", true)
                .with_property("sasl.oauthbearer.config", format!("principal={subject}")),
        }
    }

    /// Assumes `role` and logs in. Java uses AWS_MSK_IAM. librdkafka lacks that mechanism and uses OAUTHBEARER.
    pub fn with_iam(self, sts: &Sts, role: &Role, session_name: &str) -> Self {
        match self.dialect() {
            PropertyDialect::Java => self
                .with_mechanism("AWS_MSK_IAM")
                .with_property(
                    "sasl.client.callback.handler.class",
                    "software.amazon.msk.auth.iam.IAMClientCallbackHandler",
                )
                .with_assumed_role(IAM_MODULE, sts, role, session_name),
            PropertyDialect::Librdkafka => self.with_iam_oauth(sts, role, session_name),
        }
    }

    /// Assumes `role` and logs in with OAUTHBEARER and a token from AWS's signer.
    pub fn with_iam_oauth(self, sts: &Sts, role: &Role, session_name: &str) -> Self {
        let job = self.with_mechanism("OAUTHBEARER").with_assumed_role(OAUTH_MODULE, sts, role, session_name);
        let handler = "software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler";
        match job.dialect() {
            PropertyDialect::Java => job
                .with_property("sasl.login.callback.handler.class", handler)
                .with_property("sasl.client.callback.handler.class", handler),
            PropertyDialect::Librdkafka => job,
        }
    }

    pub(super) fn new(client: Client, subcommand: &str, bootstrap: impl Display, topic: &Topic) -> Self {
        Self {
            client,
            security: SecurityConfig::default(),
            args: vec![subcommand.to_owned()],
            duration: Duration::ZERO,
            report: PhantomData,
        }
        .with_option("topic", &topic.name)
        .with_property("bootstrap.servers", bootstrap)
    }

    fn dialect(&self) -> PropertyDialect {
        match self.client {
            Client::Java => PropertyDialect::Java,
            Client::Librdkafka => PropertyDialect::Librdkafka,
            other => panic!("the driver of {} has no TLS, and no SASL other than PLAIN", other.name()),
        }
    }

    fn with_assumed_role(mut self, module: &str, sts: &Sts, role: &Role, session_name: &str) -> Self {
        self.security.env = sts.env();
        let arn = role.arn();
        match self.dialect() {
            // Never add awsStsRegion: with it the library ignores AWS_ENDPOINT_URL and calls AWS.
            PropertyDialect::Java => self.with_jaas_config(
                module,
                &[("awsRoleArn", &arn), ("awsRoleSessionName", session_name), ("awsAddDefaultProviders", "false")],
            ),
            PropertyDialect::Librdkafka => self.with_option("role-arn", arn).with_option("session-name", session_name),
        }
    }

    fn with_password(self, module: &str, user: &str, password: &str) -> Self {
        match self.dialect() {
            PropertyDialect::Java => self.with_jaas_config(module, &[("username", user), ("password", password)]),
            PropertyDialect::Librdkafka => {
                self.with_property("sasl.username", user).with_property("sasl.password", password)
            }
        }
    }

    fn with_jaas_config(self, module: &str, options: &[(&str, &str)]) -> Self {
        self.with_property("sasl.jaas.config", render_jaas_config(module, options))
    }

    fn with_mechanism(mut self, mechanism: &str) -> Self {
        self.security.has_sasl = true;
        self.with_property("sasl.mechanism", mechanism).with_security_protocol()
    }

    fn with_security_protocol(self) -> Self {
        let sasl = if self.security.has_sasl { "SASL_" } else { "" };
        let transport = if self.security.has_tls { "SSL" } else { "PLAINTEXT" };
        let job = self.with_property("security.protocol", format!("{sasl}{transport}"));
        match job.dialect() {
            PropertyDialect::Java => job,
            // If `localhost` also resolves to ::1, librdkafka reports each refused IPv6 connection as an error.
            PropertyDialect::Librdkafka => job.with_property("broker.address.family", "v4"),
        }
    }
}

impl ProduceJob {
    /// Sets the size of each record's value, including its label.
    pub fn record_size(self, bytes: usize) -> Self {
        self.with_option("size", bytes)
    }

    pub fn rate(self, records_per_second: u64) -> Self {
        self.with_option("rate", records_per_second)
    }

    /// Sends the last of every `interval` records to `topic`. Java, librdkafka and franz-go only.
    pub fn second_topic(self, topic: &Topic, interval: u64) -> Self {
        self.with_option("second-topic", &topic.name).with_option("second-topic-every", interval)
    }

    /// Sends records round-robin through `count` producers, all with the same client.id. Java and librdkafka only.
    pub fn producer_count(self, count: u64) -> Self {
        self.with_option("producers", count)
    }

    /// Sends one record in each request, and buffers only a few records.
    pub fn without_batching(self) -> Self {
        let job = self.with_property("linger.ms", 0);
        match job.dialect() {
            PropertyDialect::Java => job.with_property("batch.size", 1).with_property("buffer.memory", 64 << 10),
            PropertyDialect::Librdkafka => {
                job.with_property("batch.num.messages", 1).with_property("queue.buffering.max.messages", 4)
            }
        }
    }

    /// Waits for each record to be acknowledged or to fail before sending the next.
    pub fn with_blocking_sends(self) -> Self {
        self.with_option("blocking", 1)
    }

    /// Repeats a [misbehavior](Client::misbehave) on this many threads, each with its own client.
    pub fn thread_count(self, count: u32) -> Self {
        self.with_option("threads", count)
    }

    /// Fills records with zeros, not random bytes.
    pub fn with_compressible_records(self) -> Self {
        self.with_option("compressible", 1)
    }

    /// When the run is stopped or its duration ends, waits up to `timeout` for the records already sent.
    pub fn drain_timeout(self, timeout: Duration) -> Self {
        self.with_option("drain-ms", timeout.as_millis())
    }

    /// Produces with acks=0 and closes as soon as the last record is written to the socket.
    pub fn write_and_close(self, records: u64) -> Self {
        self.with_property("acks", 0).max_records(records)
    }

    /// Commits after every `records`. Java only.
    pub fn transactions(self, transactional_id: &str, records: u64) -> Self {
        self.with_property("transactional.id", transactional_id).with_option("transaction-size", records)
    }

    /// Aborts every `nth` transaction once its records are in the log. Java only.
    pub fn abort_every(self, nth: u64) -> Self {
        self.with_option("abort-every", nth)
    }
}

impl ConsumeJob {
    /// Subscribes as a member of `group`.
    pub fn group(self, group: &str) -> Self {
        self.with_property("group.id", group)
    }

    /// Commits after every record, asynchronously in Java, librdkafka, kafka-python and kafkajs.
    pub fn commit_each_record(self) -> Self {
        self.with_option("commit-each", 1)
    }

    /// Runs this many consumers, all with the same client.id. With no group and more consumers than
    /// partitions, several read the same partition.
    pub fn consumer_count(self, count: u32) -> Self {
        self.with_option("consumers", count)
    }

    /// Subscribes as a member of a group from [`Cluster::create_share_group`](crate::Cluster::create_share_group). Java
    /// only.
    pub fn share_group(self, group: &str) -> Self {
        self.group(group).with_option("share", 1)
    }

    /// Copies records to `topic`, committing the group's offsets in the same transactions. Java only.
    pub fn copy_to(self, topic: &Topic) -> Self {
        self.with_property("enable.auto.commit", false).with_option("copy-to", &topic.name)
    }
}

enum PropertyDialect {
    Java,
    Librdkafka,
}
