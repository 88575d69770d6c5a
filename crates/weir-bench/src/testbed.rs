//! Starts a mock broker, and measures proxies in front of it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::broker::MockBroker;
use crate::connection::TlsConfig;
use crate::load::{LoadGenerator, LoadProfile};
use crate::peers::{NON_LIMITING_QUOTAS, Proxy, ProxyEnvironment, ProxySpec, Security};
use crate::table::{compute_median, to_micros};
use crate::workload::{FrameTemplate, Workload};

/// The maximum number of bytes by which address rewriting can shorten a response.
const MAX_REWRITE_SHRINK_BYTES: usize = 16;

pub struct Testbed {
    pub request: FrameTemplate,
    pub quotas: String,
    min_response_bytes: usize,
    security: Security,
    tls_config: TlsConfig,
    broker: MockBroker,
}

/// The result of one load run through one proxy.
#[derive(Clone, Copy)]
pub struct Sample {
    /// User plus system time per request.
    pub cpu_micros: f64,
    pub median_latency_micros: f64,
    pub requests_per_second: f64,
}

impl Testbed {
    pub fn new(workload: Workload, security: Security) -> Result<Self> {
        let tls_config = TlsConfig::generate_self_signed()?;
        let broker = MockBroker::start(workload, (security == Security::BothTls).then(|| tls_config.acceptor.clone()))?;
        let min_response_bytes = workload.build_response(broker.address)?.suffix.len() - MAX_REWRITE_SHRINK_BYTES;
        Ok(Self {
            request: workload.build_request()?,
            quotas: NON_LIMITING_QUOTAS.into(),
            min_response_bytes,
            security,
            tls_config,
            broker,
        })
    }

    pub fn start_proxy(&self, spec: &ProxySpec) -> Result<Proxy> {
        let Self { security, tls_config, quotas, .. } = self;
        spec.start_proxy(&ProxyEnvironment { broker: self.broker.address, security: *security, tls_config, quotas })
    }

    pub fn connect_clients(&self, proxy: &Proxy, count: usize) -> Result<LoadGenerator> {
        let tls = (self.security != Security::Plaintext).then(|| self.tls_config.connector.clone());
        LoadGenerator::connect(proxy.address, count, tls).with_context(|| proxy.process.read_log())
    }

    pub fn measure_load(
        &self,
        proxy: &Proxy,
        clients: &mut LoadGenerator,
        load: LoadProfile,
        duration: Duration,
    ) -> Result<Sample> {
        let (cpu_before, start) = (proxy.process.get_cpu_time(), Instant::now());
        let latencies = clients.run_load(&self.request, self.min_response_bytes, load, duration);
        let (elapsed, cpu) = (start.elapsed(), proxy.process.get_cpu_time().saturating_sub(cpu_before));
        let latencies = latencies.with_context(|| proxy.process.read_log())?;
        Ok(Sample {
            cpu_micros: to_micros(cpu) / latencies.len() as f64,
            requests_per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
            median_latency_micros: compute_median(latencies.into_iter().map(to_micros)),
        })
    }
}
