//! A mock broker that responds immediately and stores nothing, so that measurements isolate the proxy's cost.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::connection::FramedConnection;
use crate::load;
use crate::workload::{self, FrameTemplate, METADATA_VERSION, Workload};

pub struct MockBroker {
    pub address: SocketAddr,
    _runtime: Runtime,
}

struct Responder {
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    /// The encoded API key and version of the requests that receive `response`.
    api_key_and_version: Vec<u8>,
    response: FrameTemplate,
}

impl MockBroker {
    pub fn start(workload: Workload, tls: Option<TlsAcceptor>) -> Result<Self> {
        let runtime = load::build_runtime()?;
        let listener = runtime.block_on(async {
            let socket = TcpSocket::new_v4()?;
            socket.bind(([127, 0, 0, 1], 0).into())?;
            socket.listen(4096)
        })?;
        let address = listener.local_addr()?;
        let responder = Responder {
            address,
            tls,
            api_key_and_version: workload.build_request()?.prefix,
            response: workload.build_response(address)?,
        };
        let responder = Arc::new(responder);
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&responder).serve_connection(socket));
            }
        });
        Ok(Self { address, _runtime: runtime })
    }
}

impl Responder {
    async fn serve_connection(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        let mut connection = FramedConnection::accept(socket, self.tls.clone()).await?;
        loop {
            let ([k0, k1, v0, v1, id @ ..], _) = connection.receive_frame::<8>().await?;
            let (id, version) = (i32::from_be_bytes(id), i16::from_be_bytes([v0, v1]));
            match ApiKey::try_from(i16::from_be_bytes([k0, k1])) {
                _ if self.api_key_and_version == [k0, k1, v0, v1] => connection.send_frame(&self.response, id).await?,
                Ok(ApiKey::ApiVersions) => {
                    connection.send_frame(&workload::encode_response(&build_api_versions(), version)?, id).await?
                }
                Ok(ApiKey::Metadata) => {
                    connection
                        .send_frame(
                            &workload::encode_response(&workload::build_minimal_metadata(self.address), version)?,
                            id,
                        )
                        .await?;
                }
                other => bail!("the mock broker does not support {other:?}"),
            }
        }
    }
}

fn build_api_versions() -> ApiVersionsResponse {
    let max_versions =
        [(ApiKey::Produce, 11), (ApiKey::Fetch, 15), (ApiKey::Metadata, METADATA_VERSION), (ApiKey::ApiVersions, 3)];
    let build_range = |(key, max_version)| ApiVersion::default().with_api_key(key as i16).with_max_version(max_version);
    ApiVersionsResponse::default().with_api_keys(max_versions.map(build_range).into())
}
