//! The TLS and SASL settings of a client driver.

#[derive(Clone, Default)]
pub(crate) struct SecurityConfig {
    pub has_tls: bool,
    pub has_sasl: bool,
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScramMechanism {
    Sha256,
    Sha512,
}

impl ScramMechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }
}

/// Returns a value for `sasl.jaas.config`.
pub(crate) fn render_jaas_config(module: &str, options: &[(&str, &str)]) -> String {
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let options: String = options.iter().map(|(name, value)| format!(" {}={}", quote(name), quote(value))).collect();
    format!("{module} required{options};")
}

pub(crate) const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";
pub(crate) const SCRAM_MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule";
pub(crate) const OAUTH_MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule";
pub(crate) const IAM_MODULE: &str = "software.amazon.msk.auth.iam.IAMLoginModule";
