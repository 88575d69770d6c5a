//! A connection of the load generator or the mock broker. Like Kafka and its clients, it uses one write per frame.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Buf;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use weir_tests::{Certificate, CertificateAuthority};

use crate::workload::FrameTemplate;

const READ_BUFFER_BYTES: usize = 64 << 10;

trait Stream: AsyncBufRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncBufRead + AsyncWrite + Unpin + Send> Stream for T {}

pub struct FramedConnection(Box<dyn Stream>);

/// TLS settings with one server certificate, shared by the proxies and the mock broker.
pub struct TlsConfig {
    pub ca: CertificateAuthority,
    pub server: Certificate,
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

impl TlsConfig {
    pub fn generate_self_signed() -> Result<Self> {
        let ca = CertificateAuthority::generate();
        let server = ca.issue_server_certificate(&["localhost", "127.0.0.1"]);
        let key = PrivateKeyDer::from_pem_file(&server.key_file)?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let server_config = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![server.der.clone().into()], key)?;
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca.ca_file())?)?;
        let client_config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { ca, server, acceptor: Arc::new(server_config).into(), connector: Arc::new(client_config).into() })
    }
}

impl FramedConnection {
    pub async fn connect(address: SocketAddr, tls: Option<TlsConnector>) -> Result<Self> {
        let socket = configure_socket(TcpStream::connect(address).await?)?;
        Ok(Self(match tls {
            Some(tls) => Box::new(tls.connect(address.ip().into(), socket).await?),
            None => Box::new(socket),
        }))
    }

    pub async fn accept(socket: TcpStream, tls: Option<TlsAcceptor>) -> Result<Self> {
        Ok(Self(match tls {
            Some(tls) => Box::new(tls.accept(configure_socket(socket)?).await?),
            None => Box::new(configure_socket(socket)?),
        }))
    }

    pub async fn send_frame(&mut self, frame: &FrameTemplate, correlation_id: i32) -> Result<()> {
        let head_length = 8 + frame.prefix.len();
        let size = (head_length - 4 + frame.suffix.len()) as u32;
        let mut head = [0; 12];
        let mut rest = &mut head[..];
        for field in [&size.to_be_bytes()[..], &frame.prefix, &correlation_id.to_be_bytes()] {
            rest.write_all(field)?;
        }
        self.0.write_all_buf(&mut Buf::chain(&head[..head_length], &frame.suffix[..])).await?;
        Ok(self.0.flush().await?)
    }

    /// Reads one frame. Returns the first `HEAD` bytes after the size prefix, and the number of remaining bytes.
    pub async fn receive_frame<const HEAD: usize>(&mut self) -> Result<([u8; HEAD], usize)> {
        let size = self.0.read_u32().await? as usize;
        let mut head = [0; HEAD];
        self.0.read_exact(&mut head).await?;
        let mut remaining_bytes = size - HEAD;
        while remaining_bytes > 0 {
            let count = self.0.fill_buf().await?.len().min(remaining_bytes);
            ensure!(count > 0, "the connection closed inside a frame");
            self.0.consume(count);
            remaining_bytes -= count;
        }
        Ok((head, size - HEAD))
    }
}

fn configure_socket(socket: TcpStream) -> Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(READ_BUFFER_BYTES, socket))
}
