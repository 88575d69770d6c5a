//! The listeners of the MSK emulation and their settings.

use crate::clients::security::{IAM_MODULE, OAUTH_MODULE, PLAIN_MODULE, SCRAM_MODULE, render_jaas_config};
use crate::{Msk, ScramMechanism};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    /// TLS, then AWS_MSK_IAM signed for any host, or OAUTHBEARER with a token from an MSK signer.
    Iam,
    /// Like `Iam`, but AWS_MSK_IAM must be signed for the broker's advertised host name.
    StrictIam,
    /// TLS, then Kafka's own PLAIN, SCRAM, or OAUTHBEARER with an unsigned JWT.
    SaslSsl,
    /// Like `SaslSsl`, without TLS.
    SaslPlaintext,
    /// Requests a client certificate. A client without one is `User:ANONYMOUS`, a super user.
    Ssl,
}

impl Listener {
    pub const ALL: [Self; 5] = [Self::Iam, Self::StrictIam, Self::SaslSsl, Self::SaslPlaintext, Self::Ssl];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Iam => "IAM",
            Self::StrictIam => "STRICT_IAM",
            Self::SaslSsl => "SASL_SSL",
            Self::SaslPlaintext => "SASL_PLAINTEXT",
            Self::Ssl => "SSL",
        }
    }

    /// The port on a broker with a dedicated host.
    pub(super) fn default_port(self) -> u16 {
        match self {
            Self::Iam => 9198,
            Self::StrictIam => 9098,
            Self::SaslSsl => 9096,
            Self::SaslPlaintext => 9092,
            Self::Ssl => 9094,
        }
    }

    fn protocol(self) -> &'static str {
        match self {
            Self::Iam | Self::StrictIam => "SASL_SSL",
            _ => self.name(),
        }
    }

    /// Returns the listener's settings without the `listener.name.NAME.` prefix.
    fn render_settings(self) -> Vec<String> {
        match self {
            Self::Iam => render_iam_settings(&[]),
            Self::StrictIam => render_iam_settings(&[("host", "{host}")]),
            Self::SaslSsl | Self::SaslPlaintext => render_builtin_sasl_settings(),
            Self::Ssl => vec!["ssl.client.auth=requested".to_owned()],
        }
    }
}

/// Returns the `server.properties` lines of all listeners.
pub(super) fn render_all_settings() -> String {
    let protocols = Listener::ALL.map(|listener| format!("{}:{}", listener.name(), listener.protocol())).join(",");
    let mut lines = format!("listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{protocols}\n");
    for listener in Listener::ALL {
        for setting in listener.render_settings() {
            lines += &format!("listener.name.{}.{setting}\n", listener.name().to_lowercase());
        }
    }
    lines
}

fn render_iam_settings(options: &[(&str, &str)]) -> Vec<String> {
    vec![
        "sasl.enabled.mechanisms=AWS_MSK_IAM,OAUTHBEARER".to_owned(),
        "principal.builder.class=weir.IamPrincipalBuilder".to_owned(),
        // Kafka requires a login module. This is the client's module, which has no effect in a broker.
        format!("aws_msk_iam.sasl.jaas.config={}", render_jaas_config(IAM_MODULE, options)),
        "aws_msk_iam.sasl.server.callback.handler.class=weir.IamSaslServer$Handler".to_owned(),
        format!("oauthbearer.sasl.jaas.config={}", render_jaas_config(OAUTH_MODULE, &[])),
        "oauthbearer.sasl.server.callback.handler.class=weir.IamTokenValidator".to_owned(),
    ]
}

fn render_builtin_sasl_settings() -> Vec<String> {
    let users = Msk::USERS.map(|user| (format!("user_{user}"), Msk::get_password(user)));
    let users: Vec<_> = users.iter().map(|(option, password)| (option.as_str(), password.as_str())).collect();
    let mut settings = vec![
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER".to_owned(),
        format!("plain.sasl.jaas.config={}", render_jaas_config(PLAIN_MODULE, &users)),
        format!("oauthbearer.sasl.jaas.config={}", render_jaas_config(OAUTH_MODULE, &[])),
    ];
    for scram in ScramMechanism::ALL {
        settings.push(format!(
            "{}.sasl.jaas.config={}",
            scram.name().to_lowercase(),
            render_jaas_config(SCRAM_MODULE, &[])
        ));
    }
    settings
}
