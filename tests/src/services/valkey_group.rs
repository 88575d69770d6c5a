//! Real Valkey or Redis servers with replicas and automatic failover: in cluster mode, or monitored by Sentinels.

use std::ops::Range;

use crate::{Valkey, wait_until};

const SLOT_COUNT: usize = 16384;
const FAILURE_TIMEOUT_MS: u32 = 2000;

pub struct ValkeyGroup {
    /// Each shard's first primary, and its replica.
    pub shards: Vec<[Valkey; 2]>,
    pub sentinels: Vec<Valkey>,
}

impl ValkeyGroup {
    pub const SENTINEL_PRIMARY: &str = "quotas";

    /// Starts shards with equal slot ranges. `settings` are those of [`Valkey::start`].
    pub fn start_cluster(shard_count: usize, settings: &str) -> Self {
        let settings = format!(
            "--cluster-enabled yes --cluster-port BUS_PORT --cluster-node-timeout {FAILURE_TIMEOUT_MS} \
             --cluster-replica-validity-factor 0 {settings}"
        );
        let group = Self { shards: (0..shard_count).map(|_| start_shard(&settings)).collect(), sentinels: Vec::new() };
        for (index, [primary, _]) in group.shards.iter().enumerate() {
            let slots = group.get_slots(index);
            primary.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            primary.run_command(&format!("CLUSTER ADDSLOTSRANGE {} {}", slots.start, slots.end - 1));
        }
        let servers: Vec<_> = group.shards.iter().flatten().collect();
        for (index, server) in servers.iter().enumerate() {
            for peer in &servers[..index] {
                let [port, bus_port] = [peer.address(), peer.bus_address()].map(|address| address.port());
                server.run_command(&format!("CLUSTER MEET 127.0.0.1 {port} {bus_port}"));
            }
        }
        for [primary, replica] in &group.shards {
            let command = format!("CLUSTER REPLICATE {}", primary.send_query::<String>("CLUSTER MYID"));
            wait_until("the replica to know its primary", || replica.try_query::<()>(&command).is_ok());
        }
        wait_until("the cluster to form", || {
            servers.iter().all(|server| {
                server.send_query::<String>("CLUSTER INFO").contains("cluster_state:ok")
                    && server.send_query::<String>("CLUSTER NODES").matches("slave").count() == shard_count
            })
        });
        group.wait_for_replication()
    }

    /// Starts one shard and three Sentinels, whose config files end with `sentinel_config`.
    pub fn start_with_sentinels(settings: &str, sentinel_config: &str) -> Self {
        let [primary, replica] = start_shard(settings);
        let (name, port) = (Self::SENTINEL_PRIMARY, primary.address().port());
        replica.run_command(&format!("REPLICAOF 127.0.0.1 {port}"));
        let mut group = Self { shards: vec![[primary, replica]], sentinels: Vec::new() }.wait_for_replication();
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 2\nsentinel down-after-milliseconds {name} {FAILURE_TIMEOUT_MS}\n\
             sentinel failover-timeout {name} {}\n{sentinel_config}\n",
            2 * FAILURE_TIMEOUT_MS
        );
        group.sentinels = (0..3).map(|_| Valkey::start_sentinel(&config)).collect();
        wait_until("the Sentinels to discover the group", || {
            let expected = "slaves=1,sentinels=3";
            group.sentinels.iter().all(|sentinel| sentinel.send_query::<String>("INFO sentinel").contains(expected))
        });
        group
    }

    pub fn get_slots(&self, shard_index: usize) -> Range<usize> {
        SLOT_COUNT * shard_index / self.shards.len()..SLOT_COUNT * (shard_index + 1) / self.shards.len()
    }

    /// Returns the index of the shard that holds `key`.
    pub fn find_shard(&self, key: &str) -> usize {
        let slot = self.shards[0][1].try_query(&format!("CLUSTER KEYSLOT {key}")).unwrap_or(0);
        (0..self.shards.len()).find(|index| self.get_slots(*index).contains(&slot)).expect("every slot has a shard")
    }

    /// Disconnects a shard's replica, so that a failover loses every later write.
    pub fn stop_replication(&self, shard_index: usize) {
        let replica = &self.shards[shard_index][1];
        replica.run_command("CONFIG SET masterauth incorrect");
        replica.run_command("CLIENT KILL TYPE master");
    }

    fn wait_for_replication(self) -> Self {
        let is_synchronized = |replica: &Valkey| replica.send_query::<String>("INFO").contains("master_link_status:up");
        wait_until("the replicas to synchronize", || self.shards.iter().all(|[_, replica]| is_synchronized(replica)));
        self
    }
}

fn start_shard(settings: &str) -> [Valkey; 2] {
    [(); 2].map(|()| Valkey::start(&format!("--repl-diskless-sync-delay 0 {settings}")))
}
