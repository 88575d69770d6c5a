//! The open connections of one [`super::ValkeyConnection`], and the routing of commands to them.
//!
//! `redis::cluster::ClusterConnection` is not used: it resends commands after an I/O error and reconnects between
//! `WATCH` and `EXEC`, either of which could apply a write twice.

use std::time::{Duration, Instant};

use redis::cluster::NodeAddress;
use redis::cluster_routing::Slot;
use redis::{Arg, Cmd, Connection, ConnectionAddr, RedisError, RedisResult, Value};

use super::FleetStore;
use super::endpoint::{Node, format_node, wrap_node_error};
use crate::FleetError;

/// Nodes that one attempt to connect tries. Each may take a timeout, and the next attempt starts with the others.
const MAX_CONNECT_ATTEMPTS: usize = 3;
const MAX_REDIRECTS: usize = 3;
/// Commands that depend on their connection. A pipeline that has one is sent whole to the owner of its first key.
const NODE_LOCAL_COMMANDS: [&str; 5] = ["ASKING", "MULTI", "TIME", "UNWATCH", "WATCH"];

pub(super) struct Session {
    pub is_cluster: bool,
    pub opened_at: Instant,
    /// The first receives the commands for slots with no known owner.
    connections: Vec<(Node, Connection)>,
    /// The index of the connection that received the last node-local pipeline with `WATCH`.
    watching_index: usize,
}

/// Consecutive commands that one node must execute.
struct Batch<'a> {
    /// The index of the first command in its pipeline.
    offset: usize,
    commands: &'a [&'a Cmd],
    connection_index: usize,
    /// Set after an `ASK` reply, which means that the slot is being migrated.
    is_asking: bool,
}

impl Session {
    pub fn connect_to_store(fleet: &FleetStore) -> Result<Self, FleetError> {
        let (nodes, mut first_error) = (fleet.topology.lock().list_nodes(MAX_CONNECT_ATTEMPTS), None);
        for node in nodes {
            match Self::open_through(fleet, &node) {
                Ok(session) => return Ok(session),
                Err(error) => _ = first_error.get_or_insert(error),
            }
            fleet.topology.lock().record_failure(&node);
        }
        Err(first_error.expect("the topology has at least one seed"))
    }

    fn open_through(fleet: &FleetStore, entry_node: &Node) -> Result<Self, FleetError> {
        let endpoint = &fleet.endpoint;
        let node = match &endpoint.sentinel_primary {
            Some(name) => endpoint.query_sentinel(entry_node, name)?,
            None => entry_node.clone(),
        };
        let mut connection = endpoint.connect_to_node(&node)?;
        let is_cluster = detect_cluster_mode(fleet, &mut connection).map_err(|cause| wrap_node_error(&node, cause))?;
        // Proxies that used different standalone servers would each grant the whole limit.
        if !is_cluster && endpoint.sentinel_primary.is_none() && endpoint.seeds != [node.clone()] {
            return Err(FleetError::NotInCluster { address: format_node(&node) });
        }
        Ok(Self { is_cluster, opened_at: Instant::now(), connections: vec![(node, connection)], watching_index: 0 })
    }

    /// Returns one reply per command. A command is resent only after a redirect, which shows that it was not executed.
    ///
    /// `is_watched` marks a transaction that follows a `WATCH`. It is sent on the same connection and never redirected.
    pub fn send_commands(
        &mut self,
        fleet: &FleetStore,
        commands: &[&Cmd],
        is_watched: bool,
        timeout: Duration,
    ) -> Result<Vec<Value>, FleetError> {
        let is_node_local = NODE_LOCAL_COMMANDS.iter().any(|name| contains_command(commands, name));
        let batch_size = if self.is_cluster && !is_node_local { 1 } else { commands.len().max(1) };
        let mut batches = Vec::new();
        for (index, commands) in commands.chunks(batch_size).enumerate() {
            let connection_index = if is_watched { self.watching_index } else { self.route_batch(fleet, commands)? };
            batches.push(Batch { offset: index * batch_size, commands, connection_index, is_asking: false });
        }
        let mut replies = vec![Value::Nil; commands.len()];
        for redirect_count in 0..=MAX_REDIRECTS {
            self.write_batches(fleet, &batches, timeout)?;
            for batch in std::mem::take(&mut batches) {
                let (node, connection) = &mut self.connections[batch.connection_index];
                let result = read_replies(connection, &batch, &mut replies);
                if is_node_local && contains_command(batch.commands, "WATCH") {
                    self.watching_index = batch.connection_index;
                }
                let Err(cause) = result else { continue };
                let is_asking = cause.code() == Some("ASK");
                let may_redirect = redirect_count < MAX_REDIRECTS && !is_watched && !(is_asking && is_node_local);
                let Some((slot, target)) = parse_redirect(fleet, node, &cause).filter(|_| may_redirect) else {
                    return Err(record_failure(fleet, node, cause));
                };
                if !is_asking {
                    fleet.topology.lock().set_owner(slot, &target);
                }
                batches.push(Batch { connection_index: self.connect_node(fleet, &target)?, is_asking, ..batch });
            }
        }
        Ok(replies)
    }

    /// Returns the index of the connection to the owner of the first key in `commands`.
    fn route_batch(&mut self, fleet: &FleetStore, commands: &[&Cmd]) -> Result<usize, FleetError> {
        let key = commands.iter().find_map(|command| get_argument(command, 1)).filter(|_| self.is_cluster);
        let owner = key.and_then(|key| fleet.topology.lock().get_owner(Slot::for_key(key)).cloned());
        owner.map_or(Ok(0), |owner| self.connect_node(fleet, &owner))
    }

    /// Returns the index of the connection to `node`, which is opened if necessary.
    fn connect_node(&mut self, fleet: &FleetStore, node: &Node) -> Result<usize, FleetError> {
        if let Some(index) = self.connections.iter().position(|(connected, _)| connected == node) {
            return Ok(index);
        }
        let connection =
            fleet.endpoint.connect_to_node(node).inspect_err(|_| fleet.topology.lock().record_failure(node))?;
        self.connections.push((node.clone(), connection));
        Ok(self.connections.len() - 1)
    }

    /// Writes to every node before any reply is read, so that a pipeline takes one round trip on any number of shards.
    fn write_batches(&mut self, fleet: &FleetStore, batches: &[Batch], timeout: Duration) -> Result<(), FleetError> {
        let mut buffers = vec![Vec::new(); self.connections.len()];
        for Batch { commands, connection_index, is_asking, .. } in batches {
            let (asking, buffer) = (is_asking.then(|| redis::cmd("ASKING")), &mut buffers[*connection_index]);
            asking.iter().chain(commands.iter().copied()).for_each(|command| command.write_packed_command(buffer));
        }
        for ((node, connection), buffer) in self.connections.iter_mut().zip(buffers).filter(|pair| !pair.1.is_empty()) {
            let result = connection.set_read_timeout(Some(timeout)).and(connection.set_write_timeout(Some(timeout)));
            let result = result.and_then(|()| connection.send_packed_command(&buffer));
            result.map_err(|cause| record_failure(fleet, node, cause))?;
        }
        Ok(())
    }
}

pub(super) fn contains_command(commands: &[&Cmd], name: &str) -> bool {
    commands.iter().any(|command| get_argument(command, 0) == Some(name.as_bytes()))
}

fn get_argument(command: &Cmd, index: usize) -> Option<&[u8]> {
    match command.args_iter().nth(index)? {
        Arg::Simple(bytes) => Some(bytes),
        _ => None,
    }
}

/// Watches two keys in different slots. Unlike `INFO` and `CLUSTER`, that is permitted by the documented ACL users.
fn detect_cluster_mode(fleet: &FleetStore, connection: &mut Connection) -> RedisResult<bool> {
    let keys = [0, 1].map(|index| fleet.format_key(format_args!("demand:probe:{index}")));
    match redis::cmd("WATCH").arg(&keys).exec(connection) {
        Ok(()) => redis::cmd("UNWATCH").exec(connection).map(|()| false),
        Err(cause) if cause.code() == Some("CROSSSLOT") => Ok(true),
        Err(cause) if cause.code() == Some("NOPERM") => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// Stops at the first I/O error, whereas `Pipeline::query` would wait for the timeout once per command. After an error
/// reply it reads the remaining replies, so that the connection is still usable after a redirect.
fn read_replies(connection: &mut Connection, batch: &Batch, replies: &mut [Value]) -> RedisResult<()> {
    if batch.is_asking {
        connection.recv_response()?.extract_error()?;
    }
    let mut first_error = None;
    for reply in &mut replies[batch.offset..][..batch.commands.len()] {
        match connection.recv_response()?.extract_error() {
            Ok(value) => *reply = value,
            Err(cause) => _ = first_error.get_or_insert(cause),
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// An address without a host, as in `MOVED 1 :6380`, refers to the host of `source`.
fn parse_redirect(fleet: &FleetStore, source: &Node, cause: &RedisError) -> Option<(Slot, Node)> {
    let (address, slot) = cause.redirect_node()?;
    let target = match (address.strip_prefix(':').and_then(|port| port.parse().ok()), &**source) {
        (Some(port), ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => {
            NodeAddress::new(host.as_str(), port)
        }
        _ => address.parse().ok()?,
    };
    Some((Slot::new(slot)?, fleet.endpoint.build_node(target.host(), target.port())))
}

fn record_failure(fleet: &FleetStore, node: &Node, cause: RedisError) -> FleetError {
    if cause.is_io_error() || cause.is_cluster_error() {
        fleet.topology.lock().record_failure(node);
    }
    wrap_node_error(node, cause)
}
