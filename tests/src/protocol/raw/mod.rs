//! A blocking Kafka client that sends only the caller's requests and ignores throttle times.

mod request;
mod sasl;
mod tls;

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::create_delegation_token_request::CreatableRenewers;
use kafka_protocol::messages::{
    ApiVersionsRequest, CreateDelegationTokenRequest, ProduceRequest, ResponseHeader, SaslAuthenticateRequest,
    SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request};
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Stream};
use socket2::{Domain, Socket, Type};

pub use self::request::{
    build_batch, build_fetch_request, build_idempotent_batch, build_metadata_request, build_produce_request,
    build_random_batch,
};
pub use self::sasl::{build_oauth_message, build_plain_message, build_unsecured_jwt};
use self::tls::build_client_config;
use crate::system::is_in_test_namespace;
use crate::{Certificate, CertificateAuthority, DEFAULT_TIMEOUT};

/// One connection. Its methods panic on I/O errors; those named `try_` return them.
pub struct RawClient {
    stream: TcpStream,
    tls: Option<Box<ClientConnection>>,
    client_id: Option<Vec<u8>>,
    correlation_id: i32,
    /// The correlation id and version of each request that awaits a response.
    in_flight: VecDeque<(i32, i16)>,
}

#[derive(Debug)]
pub struct RawResponse<T> {
    pub body: T,
    /// The whole frame after its size prefix.
    pub bytes: Bytes,
}

/// A request body that is encoded once and can be sent many times.
pub(crate) struct EncodedRequest {
    api_key: i16,
    version: i16,
    header_version: i16,
    body: Vec<u8>,
}

impl EncodedRequest {
    pub(crate) fn new<R: Request>(request: &R, version: i16) -> Self {
        let mut body = Vec::new();
        request.encode(&mut body, version).expect("the request is not valid in this version");
        Self { api_key: R::KEY, version, header_version: R::header_version(version), body }
    }
}

impl RawClient {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::try_connect(address).unwrap_or_else(|error| panic!("cannot connect to {address}: {error}"))
    }

    /// Connects and sends ApiVersions, like a real client. When hundreds of connections are opened, the round trip
    /// keeps the broker's accept queue from overflowing.
    #[track_caller]
    pub fn connect_and_negotiate(address: SocketAddr, client_id: &str) -> Self {
        let mut client = Self::connect(address).with_client_id(client_id);
        client.call_api(&ApiVersionsRequest::default(), 0);
        client
    }

    pub fn try_connect(address: SocketAddr) -> io::Result<Self> {
        Self::try_connect_from(None, address)
    }

    /// A `source` address such as 127.0.0.2 stands for another host.
    pub fn try_connect_from(source: Option<IpAddr>, address: SocketAddr) -> io::Result<Self> {
        assert!(address.ip().is_loopback() || is_in_test_namespace(), "{address} is not a loopback address");
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if let Some(source) = source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.connect(&address.into())?;
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        stream.set_write_timeout(Some(DEFAULT_TIMEOUT))?;
        let client_id = Some(b"raw".to_vec());
        Ok(Self { stream, tls: None, client_id, correlation_id: 0, in_flight: VecDeque::new() })
    }

    pub fn with_client_id(mut self, client_id: impl AsRef<[u8]>) -> Self {
        self.set_client_id(Some(client_id.as_ref()));
        self
    }

    /// Sets the client.id of later requests to arbitrary bytes or null.
    pub fn set_client_id(&mut self, client_id: Option<&[u8]>) {
        self.client_id = client_id.map(<[u8]>::to_vec);
    }

    /// Returns the TCP socket, for writing malformed input, changing timeouts or half-closing. It bypasses TLS;
    /// [`RawClient::try_write`] does not.
    pub fn stream(&mut self) -> &mut TcpStream {
        &mut self.stream
    }

    #[track_caller]
    pub fn call_api<R: Request>(&mut self, request: &R, version: i16) -> RawResponse<R::Response> {
        self.try_call(request, version).expect("failed to read the response")
    }

    /// Sends `request` and returns the error code of its first partition.
    #[track_caller]
    pub fn produce_and_get_error_code(&mut self, request: &ProduceRequest) -> i16 {
        self.call_api(request, 12).body.responses[0].partition_responses[0].error_code
    }

    pub fn try_call<R: Request>(&mut self, request: &R, version: i16) -> io::Result<RawResponse<R::Response>> {
        self.try_send(request, version)?;
        self.try_receive::<R>()
    }

    /// Sends `request` without waiting for the response. Returns the frame size, excluding the size prefix.
    #[track_caller]
    pub fn send_request<R: Request>(&mut self, request: &R, version: i16) -> usize {
        self.try_send(request, version).expect("failed to send the request")
    }

    pub fn try_send<R: Request>(&mut self, request: &R, version: i16) -> io::Result<usize> {
        self.try_send_encoded(&EncodedRequest::new(request, version))
    }

    pub(crate) fn try_send_encoded(&mut self, request: &EncodedRequest) -> io::Result<usize> {
        let frame = self.build_frame(request);
        self.try_write(&frame)?;
        Ok(frame.len() - 4)
    }

    /// Encodes `request` with its size prefix, for the caller to write, and records it as in flight.
    pub fn encode_frame<R: Request>(&mut self, request: &R, version: i16) -> Vec<u8> {
        self.build_frame(&EncodedRequest::new(request, version))
    }

    pub(crate) fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Removes the latest request from the in-flight queue, as needed after a Produce with acks=0.
    pub fn expect_no_response(&mut self) {
        self.in_flight.pop_back();
    }

    /// Reads the response to the oldest request in flight, of type `R`. Panics if the correlation id differs.
    #[track_caller]
    pub fn receive_response<R: Request>(&mut self) -> RawResponse<R::Response> {
        self.try_receive::<R>().expect("failed to read the response")
    }

    pub fn try_receive<R: Request>(&mut self) -> io::Result<RawResponse<R::Response>> {
        let bytes = self.try_receive_frame()?;
        let (correlation_id, version) = self.in_flight.pop_front().expect("no request is in flight");
        let mut rest = bytes.clone();
        let header = ResponseHeader::decode(&mut rest, R::Response::header_version(version));
        assert_eq!(header.expect("invalid response header").correlation_id, correlation_id);
        let body = R::Response::decode(&mut rest, version).expect("invalid response body");
        assert!(rest.is_empty(), "{} bytes follow the response", rest.len());
        Ok(RawResponse { body, bytes })
    }

    /// Reads the next frame, without its size prefix, and does not match it to a request.
    pub fn try_receive_frame(&mut self) -> io::Result<Bytes> {
        let mut size = [0; 4];
        self.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.read_exact(&mut frame)?;
        Ok(frame.into())
    }

    /// Expects a certificate for `localhost` from `authority`, and presents `certificate` if asked.
    #[track_caller]
    pub fn connect_tls(
        address: SocketAddr,
        authority: &CertificateAuthority,
        certificate: Option<&Certificate>,
    ) -> Self {
        Self::try_connect_tls(address, "localhost", authority, certificate)
            .unwrap_or_else(|error| panic!("TLS connection to {address} failed: {error}"))
    }

    /// In TLS 1.3, a server's rejection of `certificate` appears as an error from the first request.
    pub fn try_connect_tls(
        address: SocketAddr,
        server_name: &str,
        authority: &CertificateAuthority,
        certificate: Option<&Certificate>,
    ) -> io::Result<Self> {
        let name =
            ServerName::try_from(server_name.to_owned()).expect("server_name is not a host name or an IP address");
        let mut tls =
            ClientConnection::new(build_client_config(authority, certificate), name).map_err(io::Error::other)?;
        let mut client = Self::try_connect(address)?;
        while tls.is_handshaking() {
            tls.complete_io(&mut client.stream)?;
        }
        client.tls = Some(Box::new(tls));
        Ok(client)
    }

    /// The server's certificate, to compare with [`Certificate::der`].
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.tls.as_ref()?.peer_certificates()?.first()?)
    }

    /// Writes arbitrary bytes, such as several [frames](RawClient::encode_frame) at once.
    pub fn try_write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.stream.write_all(bytes) };
        let mut stream = Stream::new(&mut **tls, &mut self.stream);
        stream.write_all(bytes)?;
        stream.flush()
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => Stream::new(&mut **tls, &mut self.stream).read_exact(buffer),
            None => self.stream.read_exact(buffer),
        }
    }

    /// After version 0 use [`RawClient::try_send_raw_token`], and after 1 [`RawClient::authenticate`].
    #[track_caller]
    pub fn send_sasl_handshake(&mut self, mechanism: &str, version: i16) -> SaslHandshakeResponse {
        self.call_api(&SaslHandshakeRequest::default().with_mechanism(mechanism.to_owned().into()), version).body
    }

    /// Sends a token in a SaslAuthenticate request.
    #[track_caller]
    pub fn send_sasl_token(&mut self, token: impl AsRef<[u8]>) -> SaslAuthenticateResponse {
        self.call_api(&SaslAuthenticateRequest::default().with_auth_bytes(Bytes::copy_from_slice(token.as_ref())), 2)
            .body
    }

    /// Sends `token` with only a size prefix and returns the server's token. On failure the server closes the
    /// connection.
    pub fn try_send_raw_token(&mut self, token: impl AsRef<[u8]>) -> io::Result<Bytes> {
        let token = token.as_ref();
        self.try_write(&[&(token.len() as u32).to_be_bytes(), token].concat())?;
        self.try_receive_frame()
    }

    /// Performs a single-step login or re-authentication. The caller checks the error code.
    #[track_caller]
    pub fn perform_login(&mut self, mechanism: &str, token: impl AsRef<[u8]>) -> SaslAuthenticateResponse {
        let handshake = self.send_sasl_handshake(mechanism, 1);
        assert_eq!(handshake.error_code, 0, "{handshake:?}");
        self.send_sasl_token(token)
    }

    #[track_caller]
    pub fn login_plain(&mut self, user: &str, password: &str) -> SaslAuthenticateResponse {
        self.perform_login("PLAIN", build_plain_message("", user, password))
    }

    /// Returns the connection's principal as `TYPE:NAME`. A broker includes it in the error response to a
    /// CreateDelegationToken request whose renewer is not a `User`.
    pub fn try_get_principal(&mut self) -> io::Result<String> {
        let renewer = CreatableRenewers::default().with_principal_type("Nobody".into());
        let request = CreateDelegationTokenRequest::default().with_renewers(vec![renewer]);
        let response = self.try_call(&request, 2)?.body;
        assert_ne!(response.error_code, 0, "a token was created");
        Ok(format!("{}:{}", response.principal_type, response.principal_name))
    }

    fn build_frame(&mut self, request: &EncodedRequest) -> Vec<u8> {
        self.correlation_id += 1;
        let mut frame = vec![0; 4];
        frame.put_i16(request.api_key);
        frame.put_i16(request.version);
        frame.put_i32(self.correlation_id);
        // Encoded manually, because kafka-protocol's header type holds only UTF-8.
        match &self.client_id {
            Some(id) => {
                frame.put_i16(id.len().try_into().expect("client.id exceeds 32767 bytes"));
                frame.put_slice(id);
            }
            None => frame.put_i16(-1),
        }
        if request.header_version >= 2 {
            frame.put_u8(0);
        }
        frame.put_slice(&request.body);
        let size = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&size.to_be_bytes());
        self.in_flight.push_back((self.correlation_id, request.version));
        frame
    }
}
